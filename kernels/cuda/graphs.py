"""Steps and the head as CUDA graphs: one for each bucket of rows, which smaller batches are padded to."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.contract import Forward, Head
from kvferry.kernels.cuda.staging import Staged, Stager, aligned
from kvferry.kernels.cuda.streams import Recording, Streams
from kvferry.kernels.operands import Batch, Bounds, Ints

# Above the largest bucket of each kind, the kernels take longer than launching them does.
LARGEST_BUCKET = 512
MIXED_BUCKETS = (8, 16, 32, 48, *range(64, 256, 32), *range(256, 512, 64), *range(512, 1024, 128), 1024, 1280, 1536)
LARGEST_MIXED_BUCKET = 2048
LARGEST_HEAD_BUCKET = 32

BeforeReplay = Callable[[Staged, Staged], None]


def buckets(sequences: int) -> list[int]:
    most = min(sequences, LARGEST_BUCKET)
    return [*(size for size in (1, 2, 4, *range(8, 64, 8), *range(64, most, 32)) if size < most), most]


def mixed_buckets(rows: int) -> list[int]:
    most = min(rows, LARGEST_MIXED_BUCKET)
    return [*(size for size in MIXED_BUCKETS if size < most), most]


class StepGraphs(ABC):
    def __init__(
        self, forward: Forward, sizes: list[int], bounds: Bounds, stager: Stager, before_replay: BeforeReplay
    ) -> None:
        """Runs each bucket once, since nothing may be compiled or planned during a capture."""
        self._forward, self._sizes, self._bounds = forward, sizes, bounds
        self._stager, self._before_replay = stager, before_replay
        nothing, tables = np.zeros(0, np.int32), np.zeros((bounds.groups, 0, 1), np.int32)
        empty = Batch(nothing, nothing, np.zeros(1, np.int32), tables)
        self._inputs = {rows: self._padded(empty, rows) for rows in reversed(sizes)}
        size = (bounds.groups, self._inputs[sizes[-1]].sequences, aligned(bounds.blocks))
        pages = torch.zeros(size, dtype=torch.int32, device=stager.streams.device)
        self._recordings: dict[int, Recording] = {}
        for inputs in self._inputs.values():
            inputs.fix(pages[:, : inputs.sequences])
            self._run(inputs)

    def capture(self) -> None:
        """The largest first, so that the others fit in its memory."""
        record = self._stager.streams.recorder()
        for rows, inputs in self._inputs.items():
            inputs.fix(inputs.pages)
            self._recordings[rows] = record(partial(self._run, inputs))

    def run_or(self, otherwise: Forward, batch: Batch) -> Tensor:
        if batch.rows > self._sizes[-1] or not self._suits(batch):
            return otherwise(batch)
        rows = self._sizes[bisect.bisect_left(self._sizes, batch.rows)]
        inputs, given = self._inputs[rows], self._padded(batch, rows)
        inputs.refill(given)
        self._before_replay(inputs, given)
        replay, result = self._recordings[rows]
        replay()
        return result[: batch.rows]

    @abstractmethod
    def _suits(self, batch: Batch) -> bool: ...

    @abstractmethod
    def _padded(self, batch: Batch, rows: int) -> Staged: ...

    def _run(self, inputs: Staged) -> Tensor:
        self._stager.current = inputs
        return self._forward(inputs.batch)


class DecodeGraphs(StepGraphs):
    """Each row of padding is a sequence of one token."""

    def _suits(self, batch: Batch) -> bool:
        return batch.rows == len(batch.starts) - 1

    def _padded(self, batch: Batch, rows: int) -> Staged:
        return Staged(_extended(batch, np.arange(batch.rows + 1, rows + 1, dtype=np.int32)), self._stager.streams)


class MixedGraphs(StepGraphs):
    """For steps with prefill or draft tokens. The rows of padding make one sequence, and sequences without rows follow.

    Only our own attention kernel, with its work lists, can run such a step without its lengths on the host.
    """

    def _suits(self, batch: Batch) -> bool:
        sequences = len(batch.starts) - 1
        return sequences < batch.rows and sequences <= self._bounds.sequences

    def _padded(self, batch: Batch, rows: int) -> Staged:
        ends = np.array([rows] if rows > batch.rows else [], np.int32)
        return Staged(_extended(batch, ends), self._stager.streams, min(rows, self._bounds.sequences) + 1)


class HeadGraphs:
    """Each keeps its logits, so only few rows get one."""

    def __init__(self, head: Head, width: int, max_rows: int, dtype: torch.dtype, streams: Streams) -> None:
        self._head, self._sizes = head, buckets(min(max_rows, LARGEST_HEAD_BUCKET))
        self._hidden = torch.zeros(self._sizes[-1], width, dtype=dtype, device=streams.device)
        runs = {rows: partial(head, self._hidden[:rows]) for rows in reversed(self._sizes)}
        for run in runs.values():
            run()
        record = streams.recorder()
        self._recordings = {rows: record(run) for rows, run in runs.items()}

    def __call__(self, hidden: Tensor) -> Tensor:
        if len(hidden) > self._sizes[-1]:
            return self._head(hidden)
        replay, logits = self._recordings[self._sizes[bisect.bisect_left(self._sizes, len(hidden))]]
        self._hidden[: len(hidden)].copy_(hidden)
        replay()
        return logits[: len(hidden)]


def _extended(batch: Batch, ends: Ints) -> Batch:
    """With sequences that end at these rows. All their rows are at position 0, and they have no block and no slot."""
    if not len(ends):
        return batch
    rows, sequences = int(ends[-1]) - batch.rows, len(ends)

    def longer(numbers: Ints, added: int, filler: int, axis: int = 0) -> Ints:
        size = (*numbers.shape[:axis], added, *numbers.shape[axis + 1 :])
        return np.concatenate([numbers, np.full(size, filler, np.int32)], axis)

    return Batch(
        longer(batch.token_ids, rows, 0),
        longer(batch.positions, rows, 0),
        np.concatenate([batch.starts, ends]),
        longer(batch.tables, sequences, -1, axis=1),
        batch.carried,
        None if batch.state_sources is None else longer(batch.state_sources, sequences, -1),
        None if batch.state_targets is None else longer(batch.state_targets, rows, -1, axis=1),
        None if batch.adapter_slots is None else longer(batch.adapter_slots, sequences, -1),
    )
