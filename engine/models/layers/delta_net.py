"""The gated delta net: a mixer whose cache is a state of fixed size. Ranks share out its key heads."""

from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from kvferry.engine.cache.spec import StateSpec
from kvferry.engine.errors import ConfigError
from kvferry.engine.models.layers.part import MixerSpec, Part, PartContext
from kvferry.engine.models.shard import Shard, Span
from kvferry.engine.models.sources import LayerSources, MatrixSource, Piece, Source, VectorSource
from kvferry.kernels.contract import StateStore
from kvferry.kernels.operands import Batch, DeltaLayer, StateShape


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(MixerSpec):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int
    # Qwen3-Next stores [key head, q|k|v|z] and [key head, b|a], and Qwen3.5 stores [q|k|v], z, b and a.
    by_key_head: bool = False
    norm: str | None = "input_layernorm"

    @property
    def cache(self) -> StateSpec:
        return StateSpec(self.key_heads, self.state_shape(Shard()).portable[-1])

    @property
    def features(self) -> set[str]:
        return {"delta_net"}

    def state_shape(self, shard: Shard, layers: int = 1) -> StateShape:
        heads, share = len(self._heads_of(shard).held), self.value_heads // self.key_heads
        return StateShape(layers, heads, heads * share, self.key_dim, self.value_dim, self.conv_kernel)

    def weights(self, layer: LayerSources) -> dict[str, Source]:
        heads, totals = self._heads_of(layer.shard), self.state_shape(Shard()).projected_widths
        spans = [heads.scaled(total // self.key_heads) for total in totals]  # this rank's share of q, k, v, z, b and a
        starts = (0, totals[0], totals[0] + totals[1])
        qkv = tuple(span.scaled(1, start).held for span, start in zip(spans, starts, strict=False))
        channels, value_heads = sum(totals[:3]), spans[-1].held
        if self.by_key_head:
            pieces = [*self._grouped(layer, "qkvz", totals[:4]), *self._grouped(layer, "ba", totals[4:])]
        else:
            pieces = [layer.column_parallel("linear_attn.in_proj_qkv", channels, rows) for rows in qkv]
            for name, total, span in zip("zba", totals[3:], spans[3:], strict=True):
                pieces.append(layer.column_parallel(f"linear_attn.in_proj_{name}", total, span.held))
        return {
            "in_proj": MatrixSource(tuple(pieces), least_bits=8),  # its errors add up in the state
            "out_proj": layer.row_parallel("linear_attn.out_proj", totals[2], spans[2]),
            "conv": VectorSource(f"{layer.prefix}linear_attn.conv1d.weight", (channels, 1, self.conv_kernel), qkv),
            "log_decay_rate": layer.vector("linear_attn.A_log", self.value_heads, value_heads, dummy=-2.0),
            "decay_bias": layer.vector("linear_attn.dt_bias", self.value_heads, value_heads, dummy=0.0),
            "head_norm": layer.vector("linear_attn.norm.weight", self.value_dim),  # without the other norms' offset
        }

    def build(self, context: PartContext) -> Part:
        backend, states, vectors = context.backend, context.store, context.weights.vectors
        assert isinstance(states, StateStore)
        in_proj, out_proj = context.weights.matrices["in_proj"], context.weights.matrices["out_proj"]
        layer = DeltaLayer(
            context.cache_place[1],
            conv=vectors["conv"].T.contiguous().to(backend.device),
            decay_rate=vectors["log_decay_rate"].exp().to(backend.device),
            decay_bias=vectors["decay_bias"].to(backend.device),
            norm=context.norm(vectors["head_norm"]),
        )

        def mix(x: Tensor, batch: Batch, add_to: Tensor | None) -> Tensor:
            projected = backend.project(x, in_proj, batch)  # [rows, q|k|v|z|b|a]
            return backend.project(backend.delta_net(projected, states, layer, batch), out_proj, batch, add_to=add_to)

        return mix

    def activation_width(self, shard: Shard) -> int:
        return 2 * sum(self.state_shape(shard).projected_widths)

    def _heads_of(self, shard: Shard) -> Span:
        if self.value_heads % self.key_heads:
            raise ConfigError(
                f"The model has {self.value_heads} linear_num_value_heads, which its {self.key_heads} "
                "linear_num_key_heads don't divide. Correct config.json."
            )
        if shard.ranks > self.key_heads:
            raise ConfigError(
                f"tensor_parallel_size is {shard.ranks}, but the model has only {self.key_heads} "
                "linear_num_key_heads. Lower it."
            )
        return shard.kv_heads(self.key_heads)

    def _grouped(self, layer: LayerSources, name: str, totals: tuple[int, ...]) -> list[Piece]:
        """From [key head, part] to [part, key head]."""
        widths, pieces = [total // self.key_heads for total in totals], []
        for width, end in zip(widths, accumulate(widths), strict=True):
            for head in self._heads_of(layer.shard).held:
                stop = head * sum(widths) + end
                pieces.append(
                    layer.column_parallel(f"linear_attn.in_proj_{name}", sum(totals), range(stop - width, stop))
                )
        return pieces
