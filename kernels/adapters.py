"""The LoRA updates of one matrix, in numbered slots."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kvferry.kernels.pages import zeroed

NO_ADAPTER = -1  # as a sequence's slot


class LowRank(NamedTuple):
    """It adds `scale * x @ a.T @ b.T` to one segment of a matrix's outputs."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [the segment's outputs, rank]
    scale: float


class AdapterShape(NamedTuple):
    slots: int
    max_rank: int
    # How many outputs come from each of the checkpoint's modules, such as q, k and v. A gate's come first.
    segments: tuple[int, ...]
    inputs: int

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return self.slots * self.max_rank * (len(self.segments) * self.inputs + sum(self.segments))


class MatrixAdapters:
    """On any torch device. Its tensors never move, so a recorded step sees a slot's new contents.

    A back end's subclass may keep another layout.
    """

    def __init__(self, shape: AdapterShape, dtype: torch.dtype, device: torch.device) -> None:
        def zeros(*size: int) -> Tensor:
            return zeroed(size, dtype) if device.type == "cpu" else torch.zeros(size, dtype=dtype, device=device)

        self.shape = shape
        self.starts = (0, *accumulate(shape.segments))
        # Both are zero past a segment's rank.
        self.a = zeros(shape.slots, len(shape.segments), shape.max_rank, shape.inputs)
        self.b = zeros(shape.slots, shape.max_rank, self.starts[-1])
        self.ranks = torch.zeros(shape.slots, len(shape.segments), dtype=torch.int32, device=device)
        self.scales = torch.zeros(shape.slots, len(shape.segments), dtype=torch.float32, device=device)

    def fill(self, slot: int, updates: Sequence[LowRank | None]) -> None:
        """Replace a slot's contents, with one update or none for each segment."""
        used = int(self.ranks[slot].max())
        self.a[slot, :, :used], self.b[slot, :used], self.ranks[slot], self.scales[slot] = 0, 0, 0, 0
        for segment, update in enumerate(updates):
            if update:
                rank, (first, end) = len(update.a), self.starts[segment : segment + 2]
                self.a[slot, segment, :rank].copy_(update.a)
                self.b[slot, :rank, first:end].copy_(update.b.T)
                self.ranks[slot, segment], self.scales[slot, segment] = rank, update.scale
