"""The one decoder, written against the kernel contract. It runs every family, whole or as one rank's shard."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kvferry.engine.cache.spec import LayerGroups
from kvferry.engine.models.layers.part import Part, PartContext
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.spec import ModelSpec
from kvferry.engine.models.weights import Weights
from kvferry.kernels.contract import Backend, KVStore
from kvferry.kernels.operands import Batch, Norm


class Sublayer(NamedTuple):
    """A mixer or a feed-forward part, with its norms."""

    part: Part
    norm: Norm
    post_norm: Norm | None


class Decoder:
    def __init__(
        self, spec: ModelSpec, shard: Shard, backend: Backend, weights: Weights, store: KVStore, context: int
    ) -> None:
        self.spec, self.backend, self._shard = spec, backend, shard
        self._matrices, self._final_norm = weights.matrices, weights.norms.get("final_norm")
        self._vocabularies = [replace(shard, rank=rank).span(spec.vocab_size) for rank in range(shard.ranks)]
        dtype = self._matrices["embedding"].dtype
        # Where all ranks run one graph, a rank's place among them is data.
        self._place = (
            torch.eye(shard.ranks, dtype=dtype)[shard.rank, :, None].to(backend.device) if shard.even else None
        )
        # Rounded to the weights' type, as it was in training.
        self._embedding_scale = float(torch.tensor(spec.embedding_scale, dtype=dtype))

        @cache
        def rotary_table(rotary: Rotary, head_dim: int) -> Tensor:
            return rotary.table(head_dim, context).to(backend.device)

        self._sublayers = []
        places = LayerGroups.of([layer.mixer.cache for layer in spec.layers]).places
        for number, layer in enumerate(spec.layers):
            for role, part in zip(layer._fields, layer, strict=True):
                matrices, norms = weights.under(f"{number}.{role}.")
                built = part.build(PartContext(backend, shard, matrices, norms, store, places[number], rotary_table))
                self._sublayers.append(Sublayer(built, norms["norm"], norms.get("post_norm")))

    def forward(self, batch: Batch) -> Tensor:
        """The last hidden state of each row. Writes the rows' keys and values to the store."""
        x = self._embed(batch)  # [rows, hidden]
        for sublayer in self._sublayers:
            x = self._apply(sublayer, x, batch)
        if self._final_norm:
            x = self.backend.norm(x, self._final_norm)
        return self.backend.linear(x, self._matrices["project_out"]) if "project_out" in self._matrices else x

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocabulary], on every rank."""
        head = self._matrices.get("head") or self._matrices["embedding"]
        logits = self.backend.linear(hidden, head, soft_cap=self.spec.logit_cap)
        if self._place is not None:
            parts = self.backend.all_reduce(logits[:, None] * self._place)  # [rows, rank, vocabulary of a rank]
            logits = torch.cat([parts[:, rank, span.own_part] for rank, span in enumerate(self._vocabularies)], 1)
        elif self._shard.ranks > 1:
            own = self._vocabularies[self._shard.rank].own
            padded = torch.nn.functional.pad(logits, (own.start, self.spec.vocab_size - own.stop))
            logits = self.backend.all_reduce(padded)
        return logits.float()

    def _embed(self, batch: Batch) -> Tensor:
        backend, matrices, first = self.backend, self._matrices, self._vocabularies[self._shard.rank].held.start
        x = backend.embed(matrices["embedding"], batch, offset=-first, scale=self._embedding_scale)
        if self._shard.ranks > 1:
            x = backend.all_reduce(x)
        if "project_in" in matrices:
            x = backend.linear(x, matrices["project_in"])
        if table := matrices.get("positions"):
            x = backend.embed(table, batch, by_position=True, offset=self.spec.position_offset, add_to=x)
        return x

    def _apply(self, sublayer: Sublayer, x: Tensor, batch: Batch) -> Tensor:
        """Run the part, sum over the ranks and add to the residual, in as few operations as the model allows."""
        backend, (part, norm, post_norm) = self.backend, sublayer
        inner, residual = backend.norm(x, norm) if self.spec.norm_first else x, None if post_norm else x
        if self._shard.ranks > 1:
            y = backend.all_reduce(part(inner, batch, None), add_to=residual)
        else:
            y = part(inner, batch, residual)
        if post_norm:
            y = backend.norm(y, post_norm, add_to=x)
        return y if self.spec.norm_first else backend.norm(y, norm)
