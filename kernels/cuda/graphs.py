"""Decode steps as CUDA graphs: one for each bucket of batch sizes, which smaller batches are padded to."""

import bisect
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.contract import Forward
from kvferry.kernels.cuda.staging import Staged, Stager, aligned
from kvferry.kernels.cuda.streams import Recording
from kvferry.kernels.operands import Batch, Bounds

LARGEST_BUCKET = 512  # above it, the kernels take longer than launching them does


def buckets(sequences: int) -> list[int]:
    most = min(sequences, LARGEST_BUCKET)
    return [*(size for size in (1, 2, 4, *range(8, 64, 8), *range(64, most, 32)) if size < most), most]


class DecodeGraphs:
    def __init__(
        self, forward: Forward, bounds: Bounds, stager: Stager, before_replay: Callable[[Staged, Staged], None]
    ) -> None:
        """Runs each bucket once, since nothing may be compiled or planned during a capture."""
        self._forward, self._stager, self._before_replay = forward, stager, before_replay
        self._sizes = buckets(bounds.sequences)
        streams, size = stager.streams, (bounds.groups, self._sizes[-1], aligned(bounds.blocks))
        pages = torch.zeros(size, dtype=torch.int32, device=streams.device)
        nothing = np.zeros(0, np.int32)
        empty = Batch(nothing, nothing, np.zeros(1, np.int32), np.zeros((bounds.groups, 0, 1), np.int32))
        self._inputs = {rows: Staged(_padded(empty, rows), streams) for rows in reversed(self._sizes)}
        self._recordings: dict[int, Recording] = {}
        for rows, inputs in self._inputs.items():
            inputs.fix(pages[:, :rows])
            self._run(inputs)

    def capture(self) -> None:
        """The largest first, so that the others fit in its memory."""
        record = self._stager.streams.recorder()
        for rows, inputs in self._inputs.items():
            inputs.fix(inputs.pages)
            self._recordings[rows] = record(partial(self._run, inputs))

    def __call__(self, batch: Batch) -> Tensor:
        if batch.rows != len(batch.starts) - 1 or batch.rows > self._sizes[-1]:
            return self._forward(batch)
        rows = self._sizes[bisect.bisect_left(self._sizes, batch.rows)]
        inputs, given = self._inputs[rows], Staged(_padded(batch, rows), self._stager.streams)
        inputs.refill(given)
        self._before_replay(inputs, given)
        replay, result = self._recordings[rows]
        replay()
        return result[: batch.rows]

    def _run(self, inputs: Staged) -> Tensor:
        self._stager.current = inputs
        return self._forward(inputs.batch)


def _padded(batch: Batch, rows: int) -> Batch:
    """Each added row is a sequence of one token, with no block."""
    if not (added := rows - batch.rows):
        return batch
    zeros, (groups, _, blocks) = np.zeros(added, np.int32), batch.tables.shape
    return Batch(
        np.concatenate([batch.token_ids, zeros]),
        np.concatenate([batch.positions, zeros]),
        np.arange(rows + 1, dtype=np.int32),
        np.concatenate([batch.tables, np.full((groups, added, blocks), -1, np.int32)], axis=1),
        batch.carried,
    )
