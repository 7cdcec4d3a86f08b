"""A matrix's LoRA slots on a GPU."""

import math
from collections.abc import Sequence

import torch

from kvferry.kernels.adapters import AdapterShape, LowRank, MatrixAdapters
from kvferry.kernels.cuda.staging import ALIGNMENT
from kvferry.kernels.cuda.streams import Streams


class CudaAdapters(MatrixAdapters):
    def __init__(self, shape: AdapterShape, dtype: torch.dtype, streams: Streams) -> None:
        super().__init__(shape, dtype, streams.device)
        self._upload = streams.upload
        # The segments' starts are counted in units, from which Triton can tell how wide its loads may be.
        self.unit = math.gcd(ALIGNMENT, *self.starts)
        self.bounds = streams.upload(torch.tensor(self.starts, dtype=torch.int32) // self.unit)

    def fill(self, slot: int, updates: Sequence[LowRank | None]) -> None:
        """It is queued behind the steps that still read the old contents, and the host waits for neither."""
        self.a[slot].zero_()
        self.b[slot].zero_()
        for segment, update in enumerate(updates):
            if update:
                rank, (first, end) = len(update.a), self.starts[segment : segment + 2]
                self.a[slot, segment, :rank].copy_(self._upload(update.a))
                self.b[slot, :rank, first:end].copy_(self._upload(update.b).T)
        numbers = self._upload(torch.tensor([(len(each.a), each.scale) if each else (0, 0.0) for each in updates]))
        self.ranks[slot].copy_(numbers[:, 0])
        self.scales[slot].copy_(numbers[:, 1])
