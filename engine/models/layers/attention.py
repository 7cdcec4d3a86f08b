"""Grouped-query attention, over the whole sequence or a sliding window."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvferry.engine.cache.spec import CacheSpec, SharedKV
from kvferry.engine.errors import ConfigError
from kvferry.engine.models.layers.part import MixerSpec, Part, PartContext
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.shard import Shard, Span
from kvferry.engine.models.sources import LayerSources, MatrixSource, Piece, Source
from kvferry.kernels.contract import KVStore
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
    output_gate: bool = False  # a sigmoid gate on each channel of the result
    value_norm: bool = False  # an RMS norm without weights
    kv_of: int | None = None  # the earlier layer whose keys and values it reads
    # The default names are Llama's. One name for all three projections means one tensor, [q|k|v].
    norm: str | None = "input_layernorm"
    q_proj: str = "self_attn.q_proj"
    k_proj: str = "self_attn.k_proj"
    v_proj: str = "self_attn.v_proj"
    o_proj: str = "self_attn.o_proj"
    q_norm: str | None = None
    k_norm: str | None = None
    sinks: str | None = None  # a tensor

    @property
    def cache(self) -> CacheSpec | SharedKV:
        return CacheSpec(self.kv_heads, self.head_dim, self.window) if self.kv_of is None else SharedKV(self.kv_of)

    @property
    def features(self) -> set[str]:
        uses = {
            "multiply": self.output_gate,
            "sinks": self.sinks,
            "partial_rotary": self.rotary and self.rotary.channels,
            "value_norm": self.value_norm,
            "shared_kv": self.kv_of is not None,
        }
        return {feature for feature, used in uses.items() if used}

    @property
    def unread_modules(self) -> tuple[str, ...]:
        return () if self.kv_of is None else tuple(filter(None, (self.k_proj, self.v_proj, self.k_norm)))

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

    def weights(self, layer: LayerSources) -> dict[str, Source]:
        dim, heads = self.head_dim, self.heads_of(layer.shard)
        norms = {"q_norm": self.q_norm, "k_norm": self.k_norm if self.kv_of is None else None}
        sources: dict[str, Source] = {
            "qkv_proj": MatrixSource(self._qkv_pieces(layer)),
            "o_proj": layer.row_parallel(self.o_proj, self.heads * dim, heads.scaled(dim), self.output_bias),
            **{name: layer.norm(module, dim) for name, module in norms.items() if module},
        }
        if self.output_gate:
            sources["gate_proj"] = MatrixSource(self._halves_of_heads(layer, 1))
        if self.sinks:
            sources["sinks"] = layer.vector(self.sinks, self.heads, heads.held, dummy=0.0)
        return sources

    def build(self, context: PartContext) -> Part:
        backend, store, matrices, norms = (
            context.backend,
            context.store,
            context.weights.matrices,
            context.weights.norms,
        )
        assert isinstance(store, KVStore)
        qkv_proj, gate_proj, o_proj = matrices["qkv_proj"], matrices.get("gate_proj"), matrices["o_proj"]
        layer = AttentionLayer(
            *context.cache_place,
            heads=len(self.heads_of(context.shard).held),
            scale=self.scale or self.head_dim**-0.5,
            window=self.window,
            soft_cap=self.soft_cap,
            rotary=context.rotary_table(self.rotary, self.head_dim) if self.rotary else None,
            query_norm=norms.get("q_norm"),
            key_norm=norms.get("k_norm"),
            value_norm=context.norm(torch.ones(self.head_dim)) if self.value_norm and self.kv_of is None else None,
            sinks=context.vector("sinks"),
            shared_kv=self.kv_of is not None,
        )

        def attend(x: Tensor, batch: Batch, add_to: Tensor | None) -> Tensor:
            qkv = backend.project(x, qkv_proj, batch)  # [rows, (heads + 2 * kv_heads) * dim]
            queries = backend.rotate_and_cache(qkv, store, layer, batch)  # [rows, heads * dim]
            mixed = backend.attention(queries, store, layer, batch)
            if gate_proj:
                mixed = backend.multiply(mixed, backend.project(x, gate_proj, batch), sigmoid=True)
            return backend.project(mixed, o_proj, batch, add_to=add_to)

        return attend

    def activation_width(self, shard: Shard) -> int:
        heads, kv_heads = len(self.heads_of(shard).held), len(shard.kv_heads(self.kv_heads).held)
        return ((3 + 2 * self.output_gate) * heads + 2 * kv_heads) * self.head_dim

    def _qkv_pieces(self, layer: LayerSources) -> tuple[Piece, ...]:
        dim, heads, kv_heads = self.head_dim, self.heads_of(layer.shard), layer.shard.kv_heads(self.kv_heads)
        fused, pieces = self.q_proj == self.k_proj, []
        for module, total, span, before in (
            (self.q_proj, self.heads, heads, 0),
            (self.k_proj, self.kv_heads, kv_heads, self.heads),
            (self.v_proj, self.kv_heads, kv_heads, self.heads + self.kv_heads),
        ):
            outputs = (self.heads + 2 * self.kv_heads if fused else total) * dim
            pieces.append(layer.column_parallel(module, outputs, span.scaled(dim, before * fused).held, self.qkv_bias))
        queries = self._halves_of_heads(layer, 0) if self.output_gate else (pieces[0],)
        return (*queries, *pieces[1:]) if self.kv_of is None else queries

    def _halves_of_heads(self, layer: LayerSources, half: int) -> tuple[Piece, ...]:
        """With an output gate, each head of `q_proj` is [query|gate]."""
        dim = self.head_dim
        starts = ((2 * head + half) * dim for head in self.heads_of(layer.shard).held)
        return tuple(
            layer.column_parallel(self.q_proj, 2 * self.heads * dim, range(start, start + dim), self.qkv_bias)
            for start in starts
        )
