"""Weights packed for the matrix product.

A panel holds two vectors' worth of outputs, input by input, so that a product reads it front to back. In a gated
matrix the first vector is the gate and the second is what it multiplies.
"""

import torch
from torch import Tensor

from kvferry.kernels.contract import Matrix
from kvferry.kernels.cpu.emit import CACHE_LINE
from kvferry.kernels.pages import zeroed

PANELS_PER_ITEM = 2
SLAB_BYTES = 64 << 20


class Arena:
    """Lays small matrices side by side, so that they too lie in huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, elements: int, dtype: torch.dtype) -> Tensor:
        length = -(-elements * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        if length > SLAB_BYTES // 4:
            return zeroed((elements,), dtype, huge_pages=True)
        if length > len(self._free):
            self._free = zeroed((SLAB_BYTES,), torch.uint8, huge_pages=True)
        taken, self._free = self._free[:length], self._free[length:]
        return taken.view(dtype)[:elements]


class PackedMatrix(Matrix):
    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, lanes: int, arena: Arena) -> None:
        super().__init__(outputs, inputs, dtype, gated)
        self.lanes = lanes
        self.items = -(-outputs * (1 + gated) // (2 * lanes * PANELS_PER_ITEM))
        panels = self.items * PANELS_PER_ITEM
        self.data = arena.take(panels * inputs * 2 * lanes, dtype)
        self.bias: Tensor | None = None  # float32 [panel, vector, lane]
        # Both views are [panel, vector, lane, input]. Two bfloat16 share a word, which a shift and a mask part.
        if dtype == torch.bfloat16:
            self._by_output = self.data.view(panels, inputs, lanes, 2).permute(0, 3, 2, 1)
        else:
            self._by_output = self.data.view(panels, inputs, 2, lanes).permute(0, 2, 3, 1)

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        self._by_output[self._places(first, len(rows), part)] = rows.to(self.dtype)

    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        if self.bias is None:
            self.bias = torch.zeros(self._by_output.shape[:3], dtype=torch.float32)
        self.bias[self._places(first, len(values), part)] = values.to(self.dtype).float()

    def _places(self, first: int, count: int, part: int) -> tuple[Tensor, Tensor, Tensor]:
        outputs = torch.arange(first, first + count)
        vectors = outputs // self.lanes * (1 + self.gated) + part
        return vectors // 2, vectors % 2, outputs % self.lanes
