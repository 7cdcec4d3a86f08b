"""The MLP, gated or plain."""

from dataclasses import dataclass

from torch import Tensor

from kvferry.engine.models.layers.part import Part, PartContext, PartSpec
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import LayerSources, MatrixSource, NormSource
from kvferry.kernels.operands import Activation, Batch


@dataclass(frozen=True, kw_only=True)
class MlpSpec(PartSpec):
    size: int
    activation: Activation
    bias: bool = False
    # The default names are Llama's.
    norm: str = "post_attention_layernorm"
    gate_proj: str | None = "mlp.gate_proj"
    up_proj: str = "mlp.up_proj"
    down_proj: str = "mlp.down_proj"

    def weights(self, layer: LayerSources) -> dict[str, MatrixSource | NormSource]:
        span, modules = layer.shard.span(self.size), filter(None, (self.gate_proj, self.up_proj))
        up = tuple(layer.column_parallel(module, self.size, span, self.bias) for module in modules)
        return {
            "up_proj": MatrixSource(up, gated=self.gate_proj is not None),
            "down_proj": layer.row_parallel(self.down_proj, self.size, span, self.bias),
        }

    def build(self, context: PartContext) -> Part:
        backend, up_proj, down_proj = context.backend, context.matrices["up_proj"], context.matrices["down_proj"]

        def mlp(x: Tensor, _: Batch, add_to: Tensor | None) -> Tensor:
            return backend.linear(backend.linear(x, up_proj, activation=self.activation), down_proj, add_to=add_to)

        return mlp

    def activation_width(self, shard: Shard) -> int:
        return 3 * len(shard.span(self.size).held)
