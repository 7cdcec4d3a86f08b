"""The MLP, gated or plain."""

from dataclasses import dataclass

from torch import Tensor

from kvferry.engine.models.layers.part import Part, PartContext, PartSpec
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import LayerSources, MatrixSource, Source
from kvferry.kernels.operands import Activation, Batch


@dataclass(frozen=True, kw_only=True)
class MlpSpec(PartSpec):
    size: int
    activation: Activation
    bias: bool = False
    # The default names are Llama's. One name for the first two means one tensor, [gate|up].
    norm: str | None = "post_attention_layernorm"
    gate_proj: str | None = "mlp.gate_proj"
    up_proj: str = "mlp.up_proj"
    down_proj: str = "mlp.down_proj"

    def weights(self, layer: LayerSources) -> dict[str, Source]:
        span, fused = layer.shard.span(self.size), self.gate_proj == self.up_proj
        up = tuple(
            layer.column_parallel(module, self.size * (1 + fused), span.scaled(1, before * fused).held, self.bias)
            for module, before in ((self.gate_proj, 0), (self.up_proj, self.size))
            if module
        )
        return {
            "up_proj": MatrixSource(up, gated=self.gate_proj is not None),
            "down_proj": layer.row_parallel(self.down_proj, self.size, span, self.bias),
        }

    def build(self, context: PartContext) -> Part:
        backend, matrices = context.backend, context.weights.matrices
        up_proj, down_proj = matrices["up_proj"], matrices["down_proj"]

        def mlp(x: Tensor, batch: Batch, add_to: Tensor | None) -> Tensor:
            inner = backend.project(x, up_proj, batch, activation=self.activation)
            return backend.project(inner, down_proj, batch, add_to=add_to)

        return mlp

    def activation_width(self, shard: Shard) -> int:
        return 3 * len(shard.span(self.size).held)
