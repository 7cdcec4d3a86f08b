"""Routed experts, and an expert that every token shares. Each rank holds a slice of every expert's width."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.layers.mlp import MlpSpec
from kvferry.engine.models.layers.part import Part, PartContext, PartSpec
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import (
    NEVER_QUANTIZED,
    LayerSources,
    MatrixSource,
    Piece,
    Source,
    StackSource,
    prefixed,
)
from kvferry.kernels.operands import Activation, Batch, Clamp, Routing


class ExpertLayout(NamedTuple):
    """How a checkpoint stores its experts. A tensor with {} in its name is one expert's, and any other stacks all."""

    router: str  # a module
    gate: str
    up: str  # the same name as `gate` means one tensor for both
    down: str
    transposed: bool = False
    interleaved: bool = False  # the gate's rows alternate with the others, and don't come first


def stacked(router: str, module: str, transposed: bool = False, interleaved: bool = False) -> ExpertLayout:
    both = f"{module}.gate_up_proj"
    return ExpertLayout(router, both, both, f"{module}.down_proj", transposed, interleaved)


def one_by_one(router: str, module: str, *projections: str) -> ExpertLayout:
    """Quantizing tools write every family's experts so, with the default names."""
    names = projections or ("gate_proj", "up_proj", "down_proj")
    gate, up, down = (f"{module}.{{}}.{name}.weight" for name in names)
    return ExpertLayout(router, gate, up, down)


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(PartSpec):
    experts: int
    top_k: int
    size: int  # of each
    activation: Activation | Clamp
    # The checkpoint has one of these. Which one makes no difference to the model, or to its identity.
    layouts: tuple[ExpertLayout, ...] = field(compare=False)
    renormalize: bool = True
    bias: bool = False  # in the router and in each matrix
    scales: str | None = None  # a tensor with a factor for each expert
    shared: MlpSpec | None = None
    shared_gate: str = "mlp.shared_expert_gate"
    norm: str | None = "post_attention_layernorm"

    @property
    def features(self) -> set[str]:
        return {"experts", "multiply"} if self.shared else {"experts"}

    def weights(self, layer: LayerSources) -> dict[str, Source]:
        if not 0 < self.top_k <= self.experts:
            raise ConfigError(f"The model chooses {self.top_k} of its {self.experts} experts. Correct config.json.")
        layout = max(self.layouts, key=lambda each: self._match(layer, each))
        ups, downs = zip(*(self._expert(layer, layout, number) for number in range(self.experts)), strict=True)
        sources: dict[str, Source] = {
            # A rounding error here would choose other experts.
            "router": layer.whole(layout.router, self.experts, layer.hidden_size, NEVER_QUANTIZED, self.bias),
            "up_proj": StackSource(ups, self.top_k),
            "down_proj": StackSource(downs, self.top_k),
        }
        if self.scales:
            sources["scales"] = layer.vector(self.scales, self.experts)
        if self.shared:
            sources["shared_gate"] = layer.whole(self.shared_gate, 1, layer.hidden_size, NEVER_QUANTIZED)
            sources |= prefixed("shared.", self.shared.weights(layer))
        return sources

    def build(self, context: PartContext) -> Part:
        backend, matrices, stacks = context.backend, context.weights.matrices, context.weights.stacks
        routing, shared = self.routing(context), self.shared and self.shared.build(context.under("shared."))

        def experts(x: Tensor, batch: Batch, add_to: Tensor | None) -> Tensor:
            scores = backend.linear(x, matrices["router"])  # [rows, experts]
            y = backend.experts(x, scores, stacks["up_proj"], stacks["down_proj"], routing, add_to)
            if shared:
                gate = backend.project(x, matrices["shared_gate"], batch)  # [rows, 1]
                y = backend.multiply(shared(x, batch, None), gate, sigmoid=True, add_to=y)
            return y

        return experts

    def routing(self, context: PartContext) -> Routing:
        return Routing(self.top_k, self.activation, self.renormalize, context.vector("scales"))

    def activation_width(self, shard: Shard) -> int:
        shared = self.shared.activation_width(shard) if self.shared else 0
        return self.experts + 3 * self.top_k * len(shard.span(self.size).held) + shared

    def _expert(self, layer: LayerSources, layout: ExpertLayout, number: int) -> tuple[MatrixSource, MatrixSource]:
        span, hidden = layer.shard.span(self.size), range(layer.hidden_size)

        def piece(name: str, shape: tuple[int, int], rows: range, columns: range, bias: bool) -> Piece:
            tensor, place = layer.prefix + name.format(number), None if "{}" in name else (number, self.experts)
            bias_name = f"{tensor}_bias" if place else f"{tensor.removesuffix('.weight')}.bias"
            return Piece(tensor, shape, rows, columns, bias_name if bias else None, layout.transposed, None, place)

        outputs = range(self.size * (1 + (layout.gate == layout.up)))
        parts = (outputs[::2], outputs[1::2]) if layout.interleaved else (outputs[: self.size], outputs[-self.size :])
        up = tuple(
            piece(name, (len(outputs), len(hidden)), rows[span.held.start : span.held.stop], hidden, self.bias)
            for name, rows in zip((layout.gate, layout.up), parts, strict=True)
        )
        # The ranks' results are summed, so one adds the bias.
        down = piece(layout.down, (len(hidden), self.size), hidden, span.held, self.bias and layer.shard.rank == 0)
        return MatrixSource(up, gated=True), MatrixSource((replace(down, kept=(hidden, span.own)),))

    def _match(self, layer: LayerSources, layout: ExpertLayout) -> int:
        """How well the checkpoint fits this layout: in the names of its tensors, and in their shapes."""
        tensors = [tensor for matrix in self._expert(layer, layout, 0) for tensor in matrix.tensors()]
        tensors.append((f"{layer.prefix}{layout.router}.weight", (self.experts, layer.hidden_size)))
        return sum(bool(layer.stored_shape(name)) + (layer.stored_shape(name) == shape) for name, shape in tensors)
