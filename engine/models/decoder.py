"""The one decoder, written against the kernel contract. It runs every family, whole or as one rank's shard."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.models.loader import Weights
from kvferry.engine.models.shard import Shard, within
from kvferry.kernels.contract import Backend, KVStore, Matrix
from kvferry.kernels.operands import AttentionLayer, Batch, Norm


@dataclass(frozen=True)
class Half:
    """Attention or the MLP: a norm, a matrix in, a matrix out, and perhaps a norm of the result."""

    norm: Norm
    widen: Matrix
    narrow: Matrix
    result_norm: Norm | None


class Decoder:
    def __init__(
        self, blueprint: Blueprint, shard: Shard, backend: Backend, weights: Weights, store: KVStore, context: int
    ) -> None:
        spec, matrices, norms = blueprint.spec, weights.matrices, weights.norms
        self.spec, self.backend, self.store = spec, backend, store
        self._matrices, self._final_norm = matrices, norms.get("final_norm")
        self._vocabulary, self._sharded = shard.vocabulary, len(blueprint.shards) > 1
        # Where all ranks run one graph, a rank's place among them is data.
        seats = torch.eye(len(blueprint.shards), dtype=blueprint.dtype)
        self._seat = seats[shard.rank, :, None].to(backend.device) if shard.core else None
        self._own_logits = [within(each.vocabulary, each.own.vocabulary) for each in blueprint.shards]
        # Rounded to the weights' type, as it was in training.
        self._embedding_scale = float(torch.tensor(spec.embedding_scale, dtype=blueprint.dtype))
        tables = {each: each.table(spec.head_dim, context).to(backend.device) for each in set(spec.rotaries) if each}
        self._layers: list[tuple[Half, AttentionLayer, Half]] = []
        for n, (window, rotary) in enumerate(zip(spec.windows, spec.rotaries, strict=True)):
            attention = AttentionLayer(
                *blueprint.groups.places[n],
                heads=len(shard.heads),
                scale=spec.attention_scale or spec.head_dim**-0.5,
                window=window,
                soft_cap=spec.attention_cap,
                rotary=tables[rotary] if rotary else None,
                query_norm=norms.get(f"{n}.query_norm"),
                key_norm=norms.get(f"{n}.key_norm"),
            )
            first, second = (
                Half(
                    norms[f"{n}.{norm}"],
                    matrices[f"{n}.{widen}"],
                    matrices[f"{n}.{narrow}"],
                    norms.get(f"{n}.{narrow}_norm"),
                )
                for norm, widen, narrow in (("attention_norm", "qkv", "output"), ("mlp_norm", "up", "down"))
            )
            self._layers.append((first, attention, second))

    def forward(self, batch: Batch) -> Tensor:
        """The last hidden state of each row. Writes the rows' keys and values to the store."""
        backend, store = self.backend, self.store
        x = self._embed(batch)  # [rows, hidden]
        for first, attention, second in self._layers:
            qkv = backend.linear(self._enter(x, first), first.widen)  # [rows, (heads + 2 * kv_heads) * dim]
            queries = backend.rotate_and_cache(qkv, store, attention, batch)  # [rows, heads * dim]
            x = self._leave(x, backend.attention(queries, store, attention, batch), first)
            wide = backend.linear(self._enter(x, second), second.widen, activation=self.spec.activation)  # [rows, mlp]
            x = self._leave(x, wide, second)
        if self._final_norm:
            x = backend.norm(x, self._final_norm)
        return backend.linear(x, self._matrices["project_out"]) if "project_out" in self._matrices else x

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocabulary], on every rank."""
        head = self._matrices.get("head") or self._matrices["embedding"]
        logits = self.backend.linear(hidden, head, soft_cap=self.spec.logit_cap)
        if self._seat is not None:
            parts = self.backend.all_reduce(logits[:, None] * self._seat)  # [rows, rank, vocabulary of a rank]
            logits = torch.cat([parts[:, rank, own] for rank, own in enumerate(self._own_logits)], 1)
        elif self._sharded:
            own = self._vocabulary
            logits = self.backend.all_reduce(
                torch.nn.functional.pad(logits, (own.start, self.spec.vocab_size - own.stop))
            )
        return logits.float()

    def _embed(self, batch: Batch) -> Tensor:
        backend, matrices = self.backend, self._matrices
        x = backend.embed(matrices["embedding"], batch, offset=-self._vocabulary.start, scale=self._embedding_scale)
        if self._sharded:
            x = backend.all_reduce(x)
        if "project_in" in matrices:
            x = backend.linear(x, matrices["project_in"])
        if "positions" in matrices:
            x = backend.embed(
                matrices["positions"], batch, by_position=True, offset=self.spec.position_offset, add_to=x
            )
        return x

    def _enter(self, x: Tensor, half: Half) -> Tensor:
        return self.backend.norm(x, half.norm) if self.spec.norm_first else x

    def _leave(self, x: Tensor, inner: Tensor, half: Half) -> Tensor:
        """Project back, sum over the ranks and add to the residual, in as few operations as the model allows."""
        backend, residual = self.backend, None if half.result_norm else x
        if self._sharded:
            y = backend.all_reduce(backend.linear(inner, half.narrow), add_to=residual)
        else:
            y = backend.linear(inner, half.narrow, add_to=residual)
        if half.result_norm:
            y = backend.norm(y, half.result_norm, add_to=x)
        return y if self.spec.norm_first else backend.norm(y, half.norm)
