"""Turns a rank's share of a stored weight's inputs into the even groups of columns that a back end takes.

A share may begin inside a group, and with activation order it holds a few inputs of every group. A smaller group
serves where it can. Otherwise the inputs are sorted by group, and each group is padded with weights of 0.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from kvferry.engine.models.sources import Piece
from kvferry.kernels.packed import PackedRows, scale_values
from kvferry.kernels.packing import GROUP_MULTIPLE, Packing

PADDING = -1
LARGE_GROUP = 128  # from this size on, padding to 32 takes less memory than a scale for each 16 does


def held_packing(stored: Packing, piece: Piece) -> Packing:
    if not stored.group:
        return stored._replace(scale="float32")
    group = math.gcd(stored.group, piece.columns.start)
    if group % GROUP_MULTIPLE == 0 and (not stored.ordered or len(piece.columns) == piece.shape[1]):
        return stored._replace(group=group)
    return stored._replace(group=GROUP_MULTIPLE * (1 + (stored.group >= LARGE_GROUP)), ordered=True)


def expected_columns(stored: Packing, piece: Piece) -> int:
    """Before the order is read. For a share of ordered inputs, it is the average."""
    held, inputs = held_packing(stored, piece), len(piece.columns)
    if not held.ordered:
        return inputs
    if stored.ordered and inputs < piece.shape[1]:
        groups = stored.groups(piece.shape[1])
        return max(inputs + groups * held.group // 2, groups * held.group)
    return stored.groups(inputs) * held.groups(stored.group) * held.group


class Columns(NamedTuple):
    stored: Packing
    held: Packing
    width: int
    groups: Tensor  # for each held group, the stored one
    order: Tensor | None  # for each column, its input or `PADDING`

    @classmethod
    def of(cls, stored: Packing, piece: Piece, group_of_input: Tensor | None) -> Self:
        held, (start, stop) = held_packing(stored, piece), (piece.columns.start, piece.columns.stop)
        if not held.ordered:
            firsts = torch.arange(start, stop, held.group or stop - start)
            return cls(stored, held, stop - start, firsts // (stored.group or piece.shape[1]), None)
        own = torch.arange(start, stop) // stored.group if group_of_input is None else group_of_input[start:stop].long()
        sorted_groups, inputs = own.sort(stable=True)
        sizes = own.bincount()
        padded = -(-sizes // held.group) * held.group
        shifts = (padded - sizes).cumsum(0) - (padded - sizes)  # the padding before each group
        order = torch.full((int(padded.sum()),), PADDING)
        order[torch.arange(len(own)) + shifts[sorted_groups]] = inputs
        return cls(stored, held, len(order), torch.repeat_interleave(padded // held.group), order)

    @property
    def inputs(self) -> Tensor | None:
        """As `Matrix.fill_order` takes them."""
        return None if self.order is None else self.order.clamp(min=0).int()

    def agrees(self, other: Self) -> bool:
        """Whether one matrix can hold both."""
        if self.order is None or other.order is None:
            return self.held == other.held
        return self.held == other.held and torch.equal(self.order, other.order)

    def padded_to(self, count: int) -> Self:
        if self.order is None:
            return self
        groups = functional.pad(self.groups, (0, (count - self.width) // self.held.group))
        order = functional.pad(self.order, (0, count - self.width), value=PADDING)
        return self._replace(width=count, groups=groups, order=order)

    def arrange(self, rows: PackedRows) -> PackedRows:
        """From what a scheme reads."""
        codes, groups = rows.codes, self.groups.to(rows.codes.device)
        scales = rows.scales.index_select(1, groups) if self.held.group else scale_values(rows.scales, self.stored)
        zeros = None if rows.zeros is None else rows.zeros.index_select(1, groups)
        if self.order is not None:
            order = self.order.to(codes.device)
            codes, padding = codes.index_select(1, order.clamp(min=0)), torch.where(order == PADDING)[0]
            codes[:, padding] = self.held.midpoint if zeros is None else zeros[:, padding // self.held.group]
        return PackedRows(codes.contiguous(), scales.contiguous(), zeros, rows.row_scales)
