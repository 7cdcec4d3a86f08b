"""One rank: its shard of the model, its KV store and swap space, and the steps that it runs on them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvferry.engine.cache.layout import HOLE, CacheLayout
from kvferry.engine.cache.messages import Copy
from kvferry.engine.errors import ConfigError
from kvferry.engine.execution.heaviest import heaviest_plans
from kvferry.engine.execution.sizing import HEAD_ROWS, kv_memory, size_cache
from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.models.decoder import Decoder
from kvferry.engine.models.loader import load_weights
from kvferry.engine.models.shard import Shard, within
from kvferry.engine.plan import Chunk, Outcome, Pick, Plan, Score
from kvferry.engine.sampling.queued import queue_descriptions, queue_samples
from kvferry.engine.sampling.sampler import describe, sample
from kvferry.engine.sizes import format_size
from kvferry.kernels.collective import ALONE, Rendezvous
from kvferry.kernels.contract import (
    SWAP_BYTES_AT_ONCE,
    Backend,
    Forward,
    Head,
    KVStore,
    MemoryUse,
    QueuedBackend,
    StaticBackend,
)
from kvferry.kernels.devices import DeviceMissing, describe_gpu, device_memory, open_backend
from kvferry.kernels.operands import Batch, Bounds
from kvferry.kernels.selection import NoBackend


class Traits(NamedTuple):
    """What a rank has settled for its device."""

    dtype: torch.dtype
    kv_dtype: torch.dtype
    overlaps: bool  # it has `advance`


class Runner:
    def __init__(self, blueprint: Blueprint, group: Rendezvous = ALONE) -> None:
        settings, self.shard = blueprint.settings, blueprint.shards[group.rank]
        name = settings.attention_backend
        try:
            if blueprint.device == "cuda":
                blueprint = blueprint.fitted_to(describe_gpu(group.gpu))
            self.blueprint, self._memory = blueprint, device_memory(blueprint.device, name, group)
            # Refuse what can't work before any download.
            self._estimate = size_cache(blueprint, kv_memory(blueprint, self._memory), quiet=True)
            needs = blueprint.needs(self.shard)
            self.backend = open_backend(blueprint.device, name, settings.threads, group, needs)
            self._model = _load_model(blueprint, self.shard, self.backend)
        except (DeviceMissing, NoBackend) as error:
            raise ConfigError(str(error)) from None
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"The GPU has no room for {format_size(blueprint.weight_bytes[group.rank])} of weights. "
                "Stop the other processes that use it, or raise tensor_parallel_size."
            ) from None
        self._queue = self.backend if isinstance(self.backend, QueuedBackend) else None
        self._pending: Callable[[], Outcome] | None = None
        self._sampled: Tensor | None = None  # the last step's tokens, on the device

    def traits(self) -> Traits:
        overlaps = self._queue is not None and not self.blueprint.settings.enforce_eager
        return Traits(self.blueprint.dtype, self.blueprint.kv_dtype, overlaps)

    def kv_memory(self) -> int:
        self._enter_thread()
        measured = self._profile(self._queue) if self._queue and self._queue.memory_use() else None
        return kv_memory(self.blueprint, self._memory, measured)

    def allocate(self, layout: CacheLayout, max_model_len: int) -> None:
        self._enter_thread()
        blueprint, settings = self.blueprint, self.blueprint.settings
        self.store = self.backend.new_store(blueprint.kv_shape(self.shard), layout.num_blocks)
        self._swap = self.store.new_swap(layout.num_swap_blocks)
        self._forward, self._head = self._model(self.store, max_model_len)
        sequences = min(settings.max_num_seqs, layout.chunk)
        bounds = Bounds(len(layout.windows), sequences, layout.blocks_for(max_model_len))
        if isinstance(self.backend, StaticBackend):
            rows = min(layout.chunk, max_model_len)
            self._forward, self._head = self.backend.compile_ahead(self._forward, self._head, rows, HEAD_ROWS, bounds)
        elif not settings.enforce_eager:
            self._forward = self.backend.compile(self._forward, layout.chunk)
            if len(blueprint.shards) == 1:  # ranks join their logits in Python
                width = blueprint.spec.embedding_size or blueprint.spec.hidden_size
                self._head = self.backend.compile_head(self._head, width, HEAD_ROWS)
        if self._queue and not settings.enforce_eager:
            self._forward = self._queue.capture(self._forward, bounds)

    def run(self, plan: Plan) -> Outcome:
        """Only rank 0 samples; the others return an empty outcome."""
        if self._queue:
            return self._start(self._queue, plan)()
        self._move(plan.copies)
        if not plan.chunks:
            return Outcome([], [])
        hidden = self._hidden(plan)
        outcome = Outcome([], [], _sums(hidden, plan))
        for logits, scores, picks in self._logits(hidden, plan):
            outcome.scores.extend(describe(logits[row].log_softmax(-1), token, top) for row, token, top in scores)
            if picks:
                outcome.samples.extend(sample(self.backend, logits, picks))
        return outcome

    def advance(self, plan: Plan | None) -> Outcome | None:
        """Queue this plan, so that the device has work when it finishes the last one. Returns that one's outcome."""
        assert self._queue
        last, self._pending = self._pending, None
        self._pending = self._start(self._queue, plan) if plan else None
        return last() if last else None

    def export(self, blocks: list[int]) -> NDArray[np.uint8]:
        """This rank's heads in the portable layout. As bytes: they cross processes faster than a tensor does."""
        self._enter_thread()
        own = within(self.shard.kv_heads, self.shard.own.kv_heads)
        return self.store.export_blocks(blocks).view(torch.uint8).numpy()[..., own, :]

    def close(self) -> None:
        self.backend.close()

    def _enter_thread(self) -> None:
        if self._queue:
            self._queue.enter_thread()

    def _profile(self, queue: QueuedBackend) -> MemoryUse | None:
        """Everything but the cache is as it will be, graphs included."""
        layout, context = self._estimate
        try:
            self.allocate(replace(layout, num_blocks=1), context)
            for plan in heaviest_plans(layout, context, self.blueprint.settings.max_num_seqs):
                self.run(plan)
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"A step of {layout.chunk:,} tokens at a context of {context:,} doesn't fit on the GPU beside the "
                "weights. Lower max_num_batched_tokens or max_model_len, or raise tensor_parallel_size."
            ) from None
        measured = queue.memory_use()
        del self.store, self._swap, self._head, self._forward
        queue.release_memory()
        return measured

    def _start(self, queue: QueuedBackend, plan: Plan) -> Callable[[], Outcome]:
        """`run`, up to where it would wait for the device."""
        queue.enter_thread()
        self._move(plan.copies)
        if not plan.chunks:
            return lambda: Outcome([], [])
        hidden = self._hidden(plan)
        tokens, samples, descriptions, sums = [], [], [], _sums(hidden, plan)
        for logits, scores, picks in self._logits(hidden, plan):
            if scores:
                rows, wanted, tops = map(list, zip(*scores, strict=True))
                given = queue.upload(torch.tensor(wanted))
                descriptions.append(queue_descriptions(queue, logits.log_softmax(-1), rows, given, tops))
            if picks:
                drawn, wait = queue_samples(queue, logits, picks)
                tokens.append(drawn)
                samples.append(wait)
        if plan.picks:  # the other ranks get rank 0's tokens through a sum
            own = torch.cat(tokens) if tokens else torch.zeros(len(plan.picks), dtype=torch.int64, device=queue.device)
            self._sampled = queue.all_reduce(own)
        return lambda: Outcome(
            [each for wait in samples for each in wait()], [each for wait in descriptions for each in wait()], sums
        )

    def _hidden(self, plan: Plan) -> Tensor:
        batch = _batch(plan.chunks)
        return self._forward(replace(batch, carried=self._sampled) if self._queue else batch)

    def _logits(self, hidden: Tensor, plan: Plan) -> Iterator[tuple[Tensor, list[Score], list[tuple[int, Pick]]]]:
        """Yields, on rank 0, logits with the scores and picks that want them, by their rows there."""
        rows = sorted({pick.row for pick in plan.picks} | {score.row for score in plan.scores})
        for start in range(0, len(rows), HEAD_ROWS):
            wanted = rows[start : start + HEAD_ROWS]
            logits = self._head(_select(hidden, wanted))
            if self.shard.rank == 0:
                place = {row: index for index, row in enumerate(wanted)}
                scores = [score._replace(row=place[score.row]) for score in plan.scores if score.row in place]
                yield logits, scores, [(place[pick.row], pick) for pick in plan.picks if pick.row in place]

    def _move(self, copies: list[Copy]) -> None:
        most = max(1, SWAP_BYTES_AT_ONCE // self.store.shape.block_bytes)
        for kind, alike in groupby(copies, lambda copy: copy.kind):
            _, sources, targets, data = map(list, zip(*alike, strict=True))
            if kind == "swap_out":
                self._swap.swap_out(sources, targets)
            elif kind == "swap_in":
                self._swap.swap_in(sources, targets)
            else:
                for part in (slice(start, start + most) for start in range(0, len(targets), most)):
                    if kind == "copy":
                        self.store.copy(sources[part], targets[part])
                    else:
                        self.store.import_blocks(targets[part], self._own_heads(data[part]))

    def _own_heads(self, blocks: list[NDArray[np.uint8]]) -> Tensor:
        heads = self.shard.kv_heads
        own = np.stack([block[..., heads.start : heads.stop, :] for block in blocks])
        return torch.from_numpy(own).view(self.store.shape.dtype)


def _load_model(blueprint: Blueprint, shard: Shard, backend: Backend) -> Callable[[KVStore, int], tuple[Forward, Head]]:
    """Load the weights. The result takes the store and the context's length, which are settled later."""
    if blueprint.device == "openvino":
        from kvferry.engine.models.openvino import load_graph  # imports OpenVINO

        return load_graph(blueprint, backend)
    weights = load_weights(blueprint, shard, backend)

    def bind(store: KVStore, context: int) -> tuple[Forward, Head]:
        decoder = Decoder(blueprint, shard, backend, weights, store, context)
        return decoder.forward, decoder.logits

    return bind


def _batch(chunks: list[Chunk]) -> Batch:
    width = max(len(table) for chunk in chunks for table in chunk.tables)
    tables = np.full((len(chunks[0].tables), len(chunks), width), HOLE, np.int32)
    token_ids: list[int] = []
    positions: list[int] = []
    for sequence, chunk in enumerate(chunks):
        token_ids += chunk.token_ids
        positions += range(chunk.start, chunk.start + len(chunk.token_ids))
        for group, table in enumerate(chunk.tables):
            tables[group, sequence, : len(table)] = table
    starts = [0, *accumulate(len(chunk.token_ids) for chunk in chunks)]
    return Batch(np.array(token_ids, np.int32), np.array(positions, np.int32), np.array(starts, np.int32), tables)


def _sums(hidden: Tensor, plan: Plan) -> list[NDArray[np.float64]]:
    """In float64, so that where a prompt was cut into chunks is lost in the rounding to float32."""
    return [hidden[rows].float().cpu().numpy().sum(0, dtype=np.float64) for rows in plan.pools]


def _select(hidden: Tensor, rows: list[int]) -> Tensor:
    if len(rows) == hidden.shape[0]:
        return hidden
    if rows[-1] - rows[0] + 1 == len(rows):
        return hidden[rows[0] : rows[-1] + 1]
    return torch.stack([hidden[row] for row in rows])
