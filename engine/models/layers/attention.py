"""Grouped-query attention, over the whole sequence or a sliding window."""

from dataclasses import dataclass

from torch import Tensor

from kvferry.engine.cache.spec import CacheSpec
from kvferry.engine.errors import ConfigError
from kvferry.engine.models.layers.part import MixerSpec, Part, PartContext
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.shard import Shard, Span
from kvferry.engine.models.sources import LayerSources, MatrixSource, NormSource
from kvferry.kernels.operands import AttentionLayer, Batch


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    rotary: Rotary | None = None
    scale: float | None = None  # by default 1 / sqrt(head_dim)
    soft_cap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    # The default names are Llama's. One name for all three projections means one tensor, [q|k|v].
    norm: str = "input_layernorm"
    q_proj: str = "self_attn.q_proj"
    k_proj: str = "self_attn.k_proj"
    v_proj: str = "self_attn.v_proj"
    o_proj: str = "self_attn.o_proj"
    q_norm: str | None = None
    k_norm: str | None = None

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.kv_heads, self.head_dim, self.window)

    def heads_of(self, shard: Shard) -> Span:
        if self.heads % self.kv_heads:
            raise ConfigError(
                f"The model has {self.heads} attention heads, which its {self.kv_heads} num_key_value_heads don't "
                "divide. Correct config.json."
            )
        if shard.ranks > self.heads:
            raise ConfigError(
                f"tensor_parallel_size is {shard.ranks}, but the model has only {self.heads} heads. Lower it."
            )
        return shard.heads(self.heads, self.kv_heads)

    def weights(self, layer: LayerSources) -> dict[str, MatrixSource | NormSource]:
        dim, heads, kv_heads = self.head_dim, self.heads_of(layer.shard), layer.shard.kv_heads(self.kv_heads)
        fused, qkv = self.q_proj == self.k_proj, []
        for module, total, span, before in (
            (self.q_proj, self.heads, heads, 0),
            (self.k_proj, self.kv_heads, kv_heads, self.heads),
            (self.v_proj, self.kv_heads, kv_heads, self.heads + self.kv_heads),
        ):
            outputs = (self.heads + 2 * self.kv_heads if fused else total) * dim
            qkv.append(layer.column_parallel(module, outputs, span.scaled(dim, before * fused), self.qkv_bias))
        norms = {"q_norm": self.q_norm, "k_norm": self.k_norm}
        return {
            "qkv_proj": MatrixSource(tuple(qkv)),
            "o_proj": layer.row_parallel(self.o_proj, self.heads * dim, heads.scaled(dim), self.output_bias),
            **{name: layer.norm(module, dim) for name, module in norms.items() if module},
        }

    def build(self, context: PartContext) -> Part:
        backend, store = context.backend, context.store
        qkv_proj, o_proj = context.matrices["qkv_proj"], context.matrices["o_proj"]
        layer = AttentionLayer(
            *context.cache_place,
            heads=len(self.heads_of(context.shard).held),
            scale=self.scale or self.head_dim**-0.5,
            window=self.window,
            soft_cap=self.soft_cap,
            rotary=context.rotary_table(self.rotary, self.head_dim) if self.rotary else None,
            query_norm=context.norms.get("q_norm"),
            key_norm=context.norms.get("k_norm"),
        )

        def attend(x: Tensor, batch: Batch, add_to: Tensor | None) -> Tensor:
            qkv = backend.linear(x, qkv_proj)  # [rows, (heads + 2 * kv_heads) * dim]
            queries = backend.rotate_and_cache(qkv, store, layer, batch)  # [rows, heads * dim]
            return backend.linear(backend.attention(queries, store, layer, batch), o_proj, add_to=add_to)

        return attend

    def activation_width(self, shard: Shard) -> int:
        return (3 * len(self.heads_of(shard).held) + 2 * len(shard.kv_heads(self.kv_heads).held)) * self.head_dim
