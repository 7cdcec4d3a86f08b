"""The one decoder, written against the kernel contract. It runs every family, whole or as one rank's shard."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kvferry.engine.cache.spec import NO_GROUP, LayerGroups
from kvferry.engine.models.layers.part import Part, PartContext, Weights
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.spec import ModelSpec
from kvferry.kernels.contract import Backend, KVStore, StateStore
from kvferry.kernels.operands import Batch, Norm


class Sublayer(NamedTuple):
    """A mixer or a feed-forward part, with its norms."""

    part: Part
    norm: Norm | None
    post_norm: Norm | None


class Decoder:
    def __init__(
        self,
        spec: ModelSpec,
        shard: Shard,
        backend: Backend,
        weights: Weights,
        stores: Sequence[KVStore],
        context: int,
        states: StateStore | None = None,
        groups: LayerGroups | None = None,
    ) -> None:
        self.spec, self.backend, self._shard = spec, backend, shard
        self._matrices = weights.matrices
        self._vocabularies = [replace(shard, rank=rank).span(spec.vocab_size) for rank in range(shard.ranks)]
        dtype = self._matrices["embedding"].dtype
        # Where all ranks run one graph, a rank's place among them is data.
        self._place = (
            torch.eye(shard.ranks, dtype=dtype)[shard.rank, :, None].to(backend.device) if shard.even else None
        )
        # Rounded to the weights' type, as it was in training.
        self._embedding_scale = float(torch.tensor(spec.embedding_scale, dtype=dtype))
        self._reads_embeddings = any(part.reads_embeddings for layer in spec.layers for part in layer)
        self._embeddings: list[Tensor] = []  # during a pass

        @cache
        def rotary_table(rotary: Rotary, head_dim: int) -> Tensor:
            return rotary.table(head_dim, context).to(backend.device)

        self._sublayers = []
        groups, embeddings = groups or LayerGroups.of([layer.mixer.cache for layer in spec.layers]), self._embeddings
        for number, (layer, place) in enumerate(zip(spec.layers, groups.places, strict=True)):
            store = states if place[0] == NO_GROUP else stores[groups.store_of(place[0])]
            for role, part in zip(layer._fields, layer, strict=True):
                own = weights.under(f"{number}.{role}.")
                built = part.build(
                    PartContext(backend, shard, own, spec.norm_eps, store, place, rotary_table, lambda: embeddings[0])
                )
                if spec.residual_scale != 1:
                    built = _scaled(built, backend, spec.residual_scale)
                self._sublayers.append(Sublayer(built, own.norms.get("norm"), own.norms.get("post_norm")))
        self._norms = [*(sublayer.norm for sublayer in self._sublayers), weights.norms.get("final_norm")]

    def forward(self, batch: Batch) -> Tensor:
        """The last hidden state of each row. Writes the rows' keys, values and recurrent state to the stores."""
        x = self._embed(batch)  # [rows, hidden]
        if self._reads_embeddings:
            self._embeddings[:] = [self.backend.multiply(x, 1.0)]  # a copy: the layers add to x in place
        if self.spec.norm_first:
            inner = self._normed(x, self._norms[0])
            for sublayer, next_norm in zip(self._sublayers, self._norms[1:], strict=True):
                x, inner = self._apply(sublayer, x, inner, batch, next_norm)
            x = inner
        else:
            for sublayer in self._sublayers:
                _, x = self._apply(sublayer, x, x, batch, sublayer.norm)
        self._embeddings.clear()
        return self.backend.linear(x, self._matrices["project_out"]) if "project_out" in self._matrices else x

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocabulary], on every rank."""
        head = self._matrices.get("head") or self._matrices["embedding"]
        if self.spec.logit_scale != 1:
            hidden = self.backend.multiply(hidden, self.spec.logit_scale)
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

    def _apply(
        self, sublayer: Sublayer, x: Tensor, inner: Tensor, batch: Batch, next_norm: Norm | None
    ) -> tuple[Tensor, Tensor]:
        """Run the part on `inner`, and add its sum over the ranks to the residual `x`, in as few operations as may be.

        Returns the new residual, as it is and through `next_norm`.
        """
        backend, (part, norm, post_norm), alone = self.backend, sublayer, self._shard.ranks == 1
        if norm is None:
            x = part(x, batch, None)
        elif post_norm:
            y = part(inner, batch, None)
            y = y if alone else backend.all_reduce(y)
            if next_norm:
                return x, backend.norm_add_norm(y, post_norm, x, next_norm)
            x = backend.norm(y, post_norm, add_to=x)
        elif alone:
            x = part(inner, batch, x)
        elif next_norm:
            return x, backend.all_reduce_norm(part(inner, batch, None), x, next_norm)
        else:
            x = backend.all_reduce(part(inner, batch, None), add_to=x)
        return x, self._normed(x, next_norm)

    def _normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self.backend.norm(x, norm) if norm else x


class MtpDecoder(Decoder):
    """A multi-token-prediction layer. `inputs` holds, for each row, the last hidden state before its token."""

    def __init__(
        self,
        spec: ModelSpec,
        shard: Shard,
        backend: Backend,
        weights: Weights,
        stores: Sequence[KVStore],
        context: int,
        inputs: Tensor,
    ) -> None:
        super().__init__(spec, shard, backend, weights, stores, context)
        self._inputs, self._input_norms = inputs, (weights.norms["embedding_norm"], weights.norms["hidden_norm"])

    def _embed(self, batch: Batch) -> Tensor:
        backend, embedded = self.backend, super()._embed(batch)
        halves = map(backend.norm, (embedded, self._inputs[: len(embedded)]), self._input_norms)
        return backend.linear(backend.concatenate(list(halves)), self._matrices["join"])


def _scaled(part: Part, backend: Backend, factor: float) -> Part:
    return lambda x, batch, add_to: backend.multiply(part(x, batch, None), factor, add_to=add_to)
