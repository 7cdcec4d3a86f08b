"""One rank's share of the model that drafts, with its KV."""

import math
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.cache.messages import Copy
from kvferry.engine.execution.batches import BatchBuilder, select_rows
from kvferry.engine.loading.drafts import widest_group
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.models.decoder import Decoder, MtpDecoder
from kvferry.engine.models.layers.part import Weights
from kvferry.engine.models.mtp import MtpSpec
from kvferry.engine.models.shard import Shard
from kvferry.engine.plan import Draft, DraftPass
from kvferry.engine.sampling.sampler import Sampler
from kvferry.kernels.contract import SWAP_BYTES_AT_ONCE, Backend, Forward, Head
from kvferry.kernels.operands import Bounds


class Drafter:
    def __init__(
        self,
        target: ResolvedConfig,
        shard: Shard,
        backend: Backend,
        weights: Weights,
        layout: CacheLayout,
        max_model_len: int,
    ) -> None:
        draft, settings = target.draft, target.settings
        assert draft
        self._backend, self._shard, self._vocab_size = backend, shard, target.spec.vocab_size
        self._group, self._empty_block = widest_group(layout.groups), layout.num_blocks
        self._stores = [backend.new_store(shape, layout.num_blocks + 1) for shape in draft.kv_shapes(shard)]
        self._sampler, self._batches = Sampler(backend), BatchBuilder(replace(layout, groups=draft.groups.specs), 0)

        spec, context = draft.spec, min(max_model_len, draft.spec.context)
        self._inputs: Tensor | None = None  # the hidden states that a multi-token-prediction layer reads
        self._target_hidden = self._own_hidden = torch.empty(0)  # of the last step, and of the last pass
        if isinstance(spec, MtpSpec):
            dtype = backend.activation_dtype(draft.dtype)
            self._inputs = torch.zeros(layout.chunk, spec.hidden_size, dtype=dtype, device=backend.device)
            decoder: Decoder = MtpDecoder(spec, shard, backend, weights, self._stores, context, self._inputs)
        else:
            decoder = Decoder(spec, shard, backend, weights, self._stores, context, groups=draft.groups)

        self._forward: Forward = decoder.forward
        self._head: Head = decoder.logits
        if not settings.enforce_eager:
            sequences = min(settings.max_num_seqs, layout.chunk)
            bounds = Bounds(len(self._stores), sequences, layout.blocks_for(max_model_len))
            self._forward = backend.capture(backend.compile(self._forward, layout.chunk), bounds)
            if shard.ranks == 1:  # ranks join their logits in Python
                self._head = backend.compile_head(self._head, spec.output_size, sequences)

    def move(self, copies: list[Copy]) -> None:
        """A multi-token-prediction layer can't compute its KV again. It copies forks', and clears what it has lost."""
        if self._inputs is None:
            return
        (store,) = self._stores
        most = max(1, SWAP_BYTES_AT_ONCE // store.shape.block_bytes)
        own = (each for each in copies if each.group == self._group and each.kind != "swap_out")
        for is_copy, group in groupby(own, lambda each: each.kind == "copy"):
            alike = list(group)
            for part in (alike[start : start + most] for start in range(0, len(alike), most)):
                sources = [each.source if is_copy else self._empty_block for each in part]
                store.copy(sources, [each.target for each in part])

    def follow(self, hidden: Tensor) -> None:
        """Note the hidden states of the target's step."""
        if self._inputs is not None:
            self._target_hidden = hidden

    def run(self, work: DraftPass) -> list[Draft]:
        """Only rank 0 returns the drafts."""
        if self._inputs is not None:
            source = self._target_hidden if work.is_first else self._own_hidden
            rows = self._backend.upload(torch.tensor(work.hidden_rows))
            torch.index_select(source, 0, rows, out=self._inputs[: len(rows)])
        chunks = [chunk._replace(tables=chunk.tables * len(self._stores)) for chunk in work.plan.chunks]
        self._own_hidden = self._forward(self._batches.build(replace(work.plan, chunks=chunks), None))
        if not (samplings := work.plan.samplings):
            return []
        logits = self._head(select_rows(self._backend, self._own_hidden, [each.row for each in samplings]))
        if self._shard.rank > 0:
            return []
        if padding := self._vocab_size - logits.shape[1]:
            logits = torch.nn.functional.pad(logits, (0, padding), value=-math.inf)
        return self._sampler.draft(logits, [each._replace(row=row) for row, each in enumerate(samplings)])
