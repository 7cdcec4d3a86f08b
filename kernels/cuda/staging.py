"""A batch's numbers on the device, brought there in one transfer."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import Batch, Ints

ALIGNMENT = 16  # numbers. Triton would compile a kernel afresh for an address or a stride that is less round.


class Staged:
    """All are int32. A graph's own `Staged` is `fixed`: its tensors stay where they are, and get new contents."""

    def __init__(self, batch: Batch, streams: Streams) -> None:
        self.batch, self.fixed = batch, False
        groups, self.sequences, blocks = batch.tables.shape
        self.is_decode = batch.rows == self.sequences
        self.host_lengths: Ints = batch.positions[batch.starts[1:] - 1] + 1
        key_starts = np.concatenate([[0], self.host_lengths.cumsum()])
        vectors = (batch.token_ids, batch.positions, batch.sequence_of_row, batch.starts, self.host_lengths, key_starts)
        *offsets, end = np.cumsum([0, *(aligned(len(vector)) for vector in vectors)]).tolist()

        size = (groups, self.sequences, aligned(blocks))
        packed = np.zeros(end + np.prod(size), np.int32)
        for offset, vector in zip(offsets, vectors, strict=True):
            packed[offset : offset + len(vector)] = vector
        packed[end:].reshape(size)[:, :, :blocks] = batch.tables + 1
        numbers = streams.upload(torch.from_numpy(packed))

        self._vectors = numbers[:end]
        self.pages = numbers[end:].view(size)  # the tables, in the store's own numbering
        self.token_ids, self.positions, self.sequence_of_row, self.starts, self.lengths, self.key_starts = (
            numbers[offset : offset + len(vector)] for offset, vector in zip(offsets, vectors, strict=True)
        )
        if batch.carried is not None and batch.token_ids.min() < 0:
            ids = self.token_ids
            ids.copy_(torch.where(ids < 0, batch.carried.index_select(0, (~ids).clamp(min=0)), ids))
        self._slots: dict[int, Tensor] = {}

    @cached_property
    def most_rows(self) -> int:
        """Of any one sequence."""
        return int(np.diff(self.batch.starts).max())

    def slots(self, group: int, block_size: int) -> Tensor:
        if group not in self._slots:
            positions = self.positions.long()
            pages = self.pages[group][self.sequence_of_row.long(), positions // block_size]
            self._slots[group] = (pages.long() - 1) * block_size + positions % block_size
        return self._slots[group]

    def fix(self, pages: Tensor) -> None:
        """Use these wider tables from now on, and forget what was derived: a graph has to record how it is."""
        self.fixed, self.pages, self._slots = True, pages, {}

    def refill(self, other: "Staged") -> None:
        """Take the contents of a batch with as many rows and sequences."""
        self._vectors.copy_(other._vectors)
        self.pages[:, :, : other.pages.shape[2]].copy_(other.pages)


class Stager:
    """Stages each batch once, however many operations ask for it."""

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self.current: Staged | None = None

    def __call__(self, batch: Batch) -> Staged:
        if self.current is None or self.current.batch is not batch:
            self.current = Staged(batch, self.streams)
        return self.current


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT
