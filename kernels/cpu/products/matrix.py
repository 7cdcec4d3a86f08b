"""Weights packed for the products, and the layout of those that stay floats.

A panel holds two vectors' worth of outputs, input by input, so that a product reads it front to back.

Panels are dealt out to four regions in turn. A core then reads four long streams, and gets more from memory than
it does with one.
"""

import torch
from torch import Tensor

from kvferry.kernels.contract import Matrix
from kvferry.kernels.cpu.emit import CACHE_LINE, Value
from kvferry.kernels.pages import zeroed

VECTORS_PER_ITEM = 4
PANELS_PER_ITEM = 2
STREAMS = 4
SLAB_BYTES = 64 << 20


def panel_start(number: Value, items: Value, inputs: Value) -> Value:
    """In elements."""
    per_stream = items * PANELS_PER_ITEM // STREAMS
    return (number % STREAMS * per_stream + number // STREAMS) * inputs * (2 * number.code.lanes)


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


class CpuMatrix(Matrix):
    """Its outputs are cut into vectors. If it is gated, each of the gate's comes before the one that it multiplies."""

    data: Tensor

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, lanes: int, multiple: int) -> None:
        """The number of vectors is rounded up to `multiple`."""
        super().__init__(outputs, inputs, dtype, gated)
        self.lanes = lanes
        self.items = -(-outputs * (1 + gated) // (lanes * multiple)) * multiple // VECTORS_PER_ITEM
        self.bias: Tensor | None = None  # float32 [vector, lane]

    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        if self.bias is None:
            self.bias = torch.zeros(self.items * VECTORS_PER_ITEM, self.lanes, dtype=torch.float32)
        self.bias[self.places(first, len(values), part)] = values.to(self.dtype).float()

    def places(self, first: int, count: int, part: int) -> tuple[Tensor, Tensor]:
        """Each output's vector and lane."""
        outputs = torch.arange(first, first + count)
        return outputs // self.lanes * (1 + self.gated) + part, outputs % self.lanes


class FloatMatrix(CpuMatrix):
    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, lanes: int, arena: Arena) -> None:
        super().__init__(outputs, inputs, dtype, gated, lanes, 2 * STREAMS)
        self.data = arena.take(self.items * VECTORS_PER_ITEM * lanes * inputs, dtype)
        # Both views are [round, stream, vector, lane, input]. Two bfloat16 share a word: a shift and a mask part them.
        if dtype == torch.bfloat16:
            self._by_output = self.data.view(STREAMS, -1, inputs, lanes, 2).permute(1, 0, 4, 3, 2)
        else:
            self._by_output = self.data.view(STREAMS, -1, inputs, 2, lanes).permute(1, 0, 3, 4, 2)

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        vectors, lanes = self.places(first, len(rows), part)
        self._by_output[vectors // (2 * STREAMS), vectors // 2 % STREAMS, vectors % 2, lanes] = rows.to(self.dtype)
