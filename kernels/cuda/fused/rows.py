"""Shares rows out among a product's programs, where each row takes one matrix of several: an expert or an adapter."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 1024  # rows that the sort takes at once


class Rows(NamedTuple):
    """Which matrix each row of the result takes. The default is a plain product."""

    repeat: int = 1  # each row of the input gives this many of the result
    chosen: Tensor | None = None  # each row's matrix. Without the next two, every row has a tile to itself.
    order: Tensor | None = None  # the rows, sorted by their matrix,
    spans: Tensor | None = None  # and [matrix, first|count] of them

    def tiles(self, count: int, size: int) -> int:
        """How many tiles of this size `count` rows may need."""
        if self.spans is not None:  # however the rows are routed, each matrix has at most one tile that isn't full
            return min(count, count // size + len(self.spans))
        return -(-count // size) if self.chosen is None else count


PLAIN = Rows()


@triton.jit(do_not_specialize=["count"])
def group(chosen: tl.tensor, order: tl.tensor, spans: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    """A counting sort of the rows, in which each program places those of one matrix."""
    matrix, members = tl.program_id(0), tl.arange(0, TILE)
    earlier = tl.zeros([TILE], tl.int32)
    for start in range(0, count, TILE):
        rows = start + members
        earlier += (tl.load(chosen + rows, mask=rows < count, other=matrix) < matrix).to(tl.int32)
    first = tl.sum(earlier, 0)
    end = first
    for start in range(0, count, TILE):
        rows = start + members
        own = (tl.load(chosen + rows, mask=rows < count, other=-1) == matrix).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, rows, mask=own > 0)
        end += tl.sum(own, 0)
    tl.store(spans + 2 * matrix, first)
    tl.store(spans + 2 * matrix + 1, end - first)


@triton.jit
def own_rows(
    tile: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,
    MATRICES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """A tile's matrix, its rows and how many of them are real. The others are row 0, so loading them needs no mask."""
    members = tl.arange(0, TILE)
    if order is not None:
        matrices = tl.arange(0, triton.next_power_of_2(MATRICES))
        firsts = tl.load(spans + 2 * matrices, mask=matrices < MATRICES, other=0)
        counts = tl.load(spans + 2 * matrices + 1, mask=matrices < MATRICES, other=0)
        tiles = tl.cdiv(counts, TILE)
        done = (tile - tl.cumsum(tiles, 0) + tiles) * TILE
        found = (done >= 0) & (done < counts)
        matrix, first = tl.sum(tl.where(found, matrices, 0), 0), tl.sum(tl.where(found, firsts + done, 0), 0)
        left = tl.sum(tl.where(found, counts - done, 0), 0)
        own = tl.load(order + first + members, mask=members < left, other=0)
    elif chosen is not None:
        matrix, left = tl.load(chosen + tile), tl.full([], 1, tl.int32)
        own = tl.where(members < left, tile, 0)
    else:
        matrix, left = tl.zeros([], tl.int32), count - tile * TILE
        own = tl.where(members < left, tile * TILE + members, 0)
    return matrix.to(tl.int64), own, left


def grouped(chosen: Tensor, matrices: int) -> Rows:
    """A row that has chosen -1 is in no tile."""
    order, spans = torch.empty_like(chosen), chosen.new_empty(matrices, 2)
    group[(matrices,)](chosen, order, spans, chosen.numel(), TILE=TILE)
    return Rows(1, chosen, order, spans)
