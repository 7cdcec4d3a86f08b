"""Cuts any batch into passes of a few fixed shapes, so that a graph for each shape can be compiled beforehand."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvferry.kernels.operands import Batch, Bounds, Ints

GROWTH = 4  # each shape costs a compile, which takes minutes on Neuron
FEWEST_TOKENS = 32
SHORTEST_CONTEXT = 256
GATHERED_TOKENS = 1 << 16  # the most KV that a pass of several sequences reads from a layer, padding included
SCRATCH = 0  # the block that padding and holes point to. A store keeps block n at n + 1.


class Shape(NamedTuple):
    """One chunk of a prompt, or one token each of several sequences."""

    sequences: int
    tokens: int
    blocks: int


class Pass(NamedTuple):
    shape: Shape
    rows: Ints  # of the batch. They come first in the pass, and padding follows.
    numbers: Ints  # the parts that `Buckets.sizes` lists


def ladder(first: int, last: int) -> list[int]:
    return [first, *ladder(first * GROWTH, last)] if first < last else [last]


def fit(rungs: list[int], size: int) -> int:
    return next(rung for rung in rungs if rung >= size)


@dataclass(frozen=True)
class Buckets:
    max_rows: int
    bounds: Bounds
    block_size: int

    @property
    def tokens(self) -> list[int]:
        return [1, *ladder(FEWEST_TOKENS, self.max_rows)] if self.max_rows > 1 else [1]

    @property
    def blocks(self) -> list[int]:
        return ladder(-(-SHORTEST_CONTEXT // self.block_size), self.bounds.blocks)

    def sequences(self, blocks: int) -> list[int]:
        return ladder(1, max(1, min(self.bounds.sequences, GATHERED_TOKENS // (blocks * self.block_size))))

    def shapes(self) -> Iterator[Shape]:
        for blocks in self.blocks:
            yield from (Shape(sequences, 1, blocks) for sequences in self.sequences(blocks))
            yield from (Shape(1, tokens, blocks) for tokens in self.tokens[1:])

    def passes(self, batch: Batch) -> Iterator[Pass]:
        counts = np.diff(batch.starts)
        needed = batch.positions[batch.starts[1:] - 1] // self.block_size + 1
        for sequence in np.flatnonzero(counts > 1):
            shape = Shape(1, fit(self.tokens, counts[sequence]), fit(self.blocks, needed[sequence]))
            yield self._pack(batch, [sequence], shape)
        # Longest first, so that a few long sequences don't widen the tables of all the others.
        decodes = sorted(np.flatnonzero(counts == 1), key=lambda sequence: -needed[sequence])
        while decodes:
            blocks = fit(self.blocks, needed[decodes[0]])
            rungs = self.sequences(blocks)
            taken, decodes = decodes[: rungs[-1]], decodes[rungs[-1] :]
            yield self._pack(batch, taken, Shape(fit(rungs, len(taken)), 1, blocks))

    def sizes(self, shape: Shape) -> list[int]:
        """Of the parts of `Pass.numbers`: token ids, positions, each group's slots, and each group's tables."""
        rows, groups = shape.sequences * shape.tokens, self.bounds.groups
        return [rows, rows, groups * rows, groups * shape.sequences * shape.blocks]

    def _pack(self, batch: Batch, sequences: list[np.intp], shape: Shape) -> Pass:
        """One array, since each upload has a fixed cost. Padding is all zeros: position 0 of the scratch block."""
        rows = np.concatenate([np.arange(*batch.starts[each : each + 2], dtype=np.int32) for each in sequences])
        sizes, groups = self.sizes(shape), self.bounds.groups
        numbers = np.zeros(sum(sizes), np.int32)
        token_ids, positions, slots, tables = np.split(numbers, np.cumsum(sizes[:-1]))
        token_ids[: len(rows)], positions[: len(rows)] = batch.token_ids[rows], batch.positions[rows]
        places, offsets = np.divmod(batch.positions[rows], self.block_size)
        blocks = batch.tables[:, batch.sequence_of_row[rows], places] + 1
        slots.reshape(groups, -1)[:, : len(rows)] = blocks * self.block_size + offsets
        given = batch.tables[:, sequences, : shape.blocks] + 1
        tables.reshape(groups, shape.sequences, -1)[:, : len(sequences), : given.shape[2]] = given
        return Pass(shape, rows, numbers)
