"""A packed matrix on any torch device. Its weights are widened for each product."""

import torch
from torch import Tensor
from torch.nn import functional

from kvferry.kernels.contract import Matrix, PackedShape
from kvferry.kernels.packed import SCALE_DTYPES, PackedRows, dequantize, in_input_order


class PackedMatrix(Matrix):
    """A gate's rows come first. Two codes of 4 bits share a byte, with the even column in the low half."""

    def __init__(self, shape: PackedShape, device: torch.device) -> None:
        super().__init__(shape.outputs, shape.inputs, shape.dtype, shape.gated)
        self.packing, self.columns = shape.packing, shape.columns
        packing, rows = shape.packing, shape.outputs * (1 + shape.gated)
        groups = packing.groups(shape.columns)

        def zeros(dtype: torch.dtype, *size: int) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=device)

        self.codes = zeros(torch.uint8, rows, -(-shape.columns * packing.bits // 8))
        self.scales = zeros(SCALE_DTYPES[packing.scale], rows, groups)
        self.zeros = zeros(torch.uint8, rows, groups) if packing.zeros else None
        self.row_scales = zeros(torch.float32, rows) if packing.row_scales else None
        self.order = zeros(torch.int32, shape.columns) if packing.ordered else None
        self.bias = zeros(shape.dtype, rows)

    @property
    def weight(self) -> Tensor:
        return self.rows(slice(None))

    def rows(self, which: slice | Tensor) -> Tensor:
        """[rows, inputs], in the matrix's dtype."""
        stored = self._stored.select(which)
        if self.packing.bits == 4:
            codes = torch.stack([stored.codes & 15, stored.codes >> 4], -1).flatten(1)
            stored = stored._replace(codes=codes[:, : self.columns])
        return in_input_order(dequantize(stored, self.packing), self.order, self.inputs).to(self.dtype)

    def fill_packed(self, first: int, rows: PackedRows, part: int = 0) -> None:
        if self.packing.bits == 4:
            codes = functional.pad(rows.codes, (0, self.columns % 2))
            rows = rows._replace(codes=codes[:, ::2] | codes[:, 1::2] << 4)
        for target, source in zip(self._stored, rows, strict=True):
            if target is not None and source is not None:
                target.narrow(0, part * self.outputs + first, len(source)).copy_(source)

    def fill_order(self, order: Tensor) -> None:
        assert self.order is not None
        self.order.copy_(order)

    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        self.bias.narrow(0, part * self.outputs + first, len(values)).copy_(values)

    @property
    def _stored(self) -> PackedRows:
        return PackedRows(self.codes, self.scales, self.zeros, self.row_scales)
