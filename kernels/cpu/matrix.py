"""Weights packed for the matrix product.

A panel holds two vectors' worth of outputs, input by input, so that a product reads it front to back. In a gated
matrix the first vector is the gate and the second is what it multiplies.

Panels are dealt out to four regions in turn. A core then reads four long streams, and gets more from memory than
it does with one.
"""

import torch
from torch import Tensor

from kvferry.kernels.contract import Matrix
from kvferry.kernels.cpu.emit import CACHE_LINE, Value
from kvferry.kernels.pages import zeroed

PANELS_PER_ITEM = 2
STREAMS = 4
SLAB_BYTES = 64 << 20


def panel_start(number: Value, panels: Value, inputs: Value) -> Value:
    """In elements."""
    return (number % STREAMS * (panels // STREAMS) + number // STREAMS) * inputs * (2 * number.code.lanes)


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
        self.panels = -(-outputs * (1 + gated) // (2 * lanes * STREAMS)) * STREAMS
        self.data = arena.take(self.panels * inputs * 2 * lanes, dtype)
        self.bias: Tensor | None = None  # float32 [round, stream, vector, lane]
        # Both views are [round, stream, vector, lane, input]. Two bfloat16 share a word: a shift and a mask part them.
        if dtype == torch.bfloat16:
            self._by_output = self.data.view(STREAMS, -1, inputs, lanes, 2).permute(1, 0, 4, 3, 2)
        else:
            self._by_output = self.data.view(STREAMS, -1, inputs, 2, lanes).permute(1, 0, 3, 4, 2)

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        self._by_output[self._places(first, len(rows), part)] = rows.to(self.dtype)

    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        if self.bias is None:
            self.bias = torch.zeros(self._by_output.shape[:4], dtype=torch.float32)
        self.bias[self._places(first, len(values), part)] = values.to(self.dtype).float()

    def _places(self, first: int, count: int, part: int) -> tuple[Tensor, ...]:
        outputs = torch.arange(first, first + count)
        vectors = outputs // self.lanes * (1 + self.gated) + part
        return vectors // (2 * STREAMS), vectors // 2 % STREAMS, vectors % 2, outputs % self.lanes
