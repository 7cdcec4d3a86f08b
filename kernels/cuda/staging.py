"""A batch's numbers on the device, brought there in one transfer."""

import math
from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import Batch, Ints

ALIGNMENT = 16  # numbers. Triton would compile a kernel afresh for an address or a stride that is less round.

Derived = TypeVar("Derived")


class Vector(NamedTuple):
    given: Ints | None
    length: int
    filler: int = 0  # after what is given


class Staged:
    """All are int32. A graph's own `Staged` is `fixed`: its tensors stay where they are, and get new contents."""

    def __init__(self, batch: Batch, streams: Streams, sequences: int | None = None) -> None:
        """With `sequences`, the batch's own are followed by some that have no rows, and no tables."""
        self.batch, self.fixed = batch, False
        groups, own, blocks = batch.tables.shape
        self.sequences = sequences = sequences or own
        self.is_decode = batch.rows == own == sequences
        self.host_lengths: Ints = batch.positions[batch.starts[1:] - 1] + 1
        targets = (None, None) if batch.state_targets is None else batch.state_targets
        vectors = (
            Vector(batch.token_ids, batch.rows),
            Vector(batch.positions, batch.rows),
            Vector(batch.sequence_of_row, batch.rows),
            Vector(batch.starts, sequences + 1, batch.rows),
            Vector(self.host_lengths, sequences),
            Vector(np.concatenate([[0], self.host_lengths.cumsum()]), sequences + 1),
            Vector(batch.adapter_slots, sequences, -1),
            Vector(batch.state_sources, sequences, -1),
            *(Vector(each, batch.rows, -1) for each in targets),
        )
        *offsets, end = accumulate((aligned(vector.length) for vector in vectors), initial=0)

        size = (groups, own, aligned(blocks))
        packed = np.zeros(end + math.prod(size), np.int32)
        for offset, (given, length, filler) in zip(offsets, vectors, strict=True):
            if filler:
                packed[offset : offset + length] = filler
            if given is not None:
                packed[offset : offset + len(given)] = given
        packed[end:].reshape(size)[:, :, :blocks] = batch.tables + 1
        numbers = streams.upload(torch.from_numpy(packed))

        self._vectors = numbers[:end]
        self.pages = numbers[end:].view(size)  # the tables, in the store's own numbering
        views = [numbers[offset : offset + vector.length] for offset, vector in zip(offsets, vectors, strict=True)]
        self.token_ids, self.positions, self.sequence_of_row, self.starts, self.lengths, self.key_starts = views[:6]
        self.adapter_slots, self.state_sources, *self.state_targets = views[6:]
        if batch.carried is not None and batch.token_ids.min() < 0:
            ids = self.token_ids
            ids.copy_(torch.where(ids < 0, batch.carried.index_select(0, (~ids).clamp(min=0)), ids))
        self._derived: dict[Hashable, Any] = {}

    @cached_property
    def most_rows(self) -> int:
        """Of any one sequence."""
        return int(np.diff(self.batch.starts).max())

    def derived(self, key: Hashable, compute: Callable[[], Derived]) -> Derived:
        """What the layers share is computed on the device once a step."""
        if key not in self._derived:
            self._derived[key] = compute()
        result: Derived = self._derived[key]
        return result

    def slots(self, group: int, block_size: int) -> Tensor:
        def compute() -> Tensor:
            positions = self.positions.long()
            pages = self.pages[group][self.sequence_of_row.long(), positions // block_size]
            return (pages.long() - 1) * block_size + positions % block_size

        return self.derived(("slots", group), compute)

    def fix(self, pages: Tensor) -> None:
        """Use these wider tables from now on, and forget what was derived: a graph has to record how it is."""
        self.fixed, self.pages, self._derived = True, pages, {}

    def refill(self, other: "Staged") -> None:
        """Take the contents of a batch with as many rows and sequences."""
        self._vectors.copy_(other._vectors)
        _, sequences, blocks = other.pages.shape
        self.pages[:, :sequences, :blocks].copy_(other.pages)

    def refuse_graph(self, what: str) -> None:
        """For code that reads the batch on the host: a graph would keep the numbers that it was recorded with."""
        if self.fixed:
            raise RuntimeError(f"a graph can't hold {what}")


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
