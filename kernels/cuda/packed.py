"""Packed weights on a GPU, laid out for the kernel that multiplies with them."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from kvferry.kernels.contract import MatrixStack, PackedShape
from kvferry.kernels.cuda.matrices import NOWHERE
from kvferry.kernels.packed import PackedRows, dequantize, in_input_order
from kvferry.kernels.reference.packed import PackedMatrix

TILE_COLUMNS = 128
LEAST_FP8_GROUP = 32  # the inputs of one FP8 instruction


class CudaPackedMatrix(PackedMatrix):
    """Its codes lie as [tile of 128 columns, row, byte], so a program reads one stretch of memory at each step.

    For FP8 products the columns are in order. Otherwise a 16-bit word has 2 or 4 `lanes`, and each lane of `span`
    neighbouring words holds `span` neighbouring columns. A word then lies where the tensor cores expect a 16-bit
    weight, and is widened in place.
    """

    def __init__(self, shape: PackedShape, fp8_products: bool) -> None:
        """It has no memory until a `CudaPackedStack` gives it some."""
        super().__init__(shape, NOWHERE)
        packing = shape.packing
        self.step = math.gcd(packing.group, TILE_COLUMNS)  # columns of a tile that share a scale
        fits = packing.element == "e4m3" and self.step >= LEAST_FP8_GROUP and not packing.ordered
        self.fp8_product = fp8_products and packing.fp8_inputs and fits and shape.dtype != torch.float32
        self.lanes = 1 if self.fp8_product else 16 // packing.bits
        self.span = min(self.step, TILE_COLUMNS // self.lanes)
        self.tiles = -(-shape.columns // TILE_COLUMNS)
        self.codes = self.codes.new_empty(self.tiles, len(self.bias), TILE_COLUMNS * packing.bits // 8)

    def fill_packed(self, first: int, rows: PackedRows, part: int = 0) -> None:
        codes = functional.pad(rows.codes.to(self.codes.device), (0, self.tiles * TILE_COLUMNS - self.columns))
        codes = codes.unflatten(1, (-1, self.lanes, self.span)).mT.flatten(1)
        if self.packing.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        for target, source in zip(self._stored, rows._replace(codes=codes.unflatten(1, (self.tiles, -1))), strict=True):
            if target is not None and source is not None:
                target.narrow(0, part * self.outputs + first, len(source)).copy_(source)

    def rows(self, which: slice | Tensor) -> Tensor:
        stored = self._stored.select(which)
        codes = stored.codes if self.packing.bits == 8 else torch.stack([stored.codes & 15, stored.codes >> 4], -1)
        codes = codes.flatten(1).unflatten(1, (-1, self.span, self.lanes)).mT.flatten(1)[:, : self.columns]
        weights = dequantize(stored._replace(codes=codes), self.packing)
        return in_input_order(weights, self.order, self.inputs).to(self.dtype)

    @property
    def _stored(self) -> PackedRows:
        return super()._stored._replace(codes=self.codes.transpose(0, 1))


class CudaPackedStack(MatrixStack):
    """Each of its matrices' tensors follows the same one of the matrix before, so a kernel needs only the first's."""

    def __init__(self, count: int, shape: PackedShape, fp8_products: bool, device: torch.device) -> None:
        matrices = [CudaPackedMatrix(shape, fp8_products) for _ in range(count)]
        self.first = matrices[0]
        for name, like in dict(vars(self.first)).items():
            if isinstance(like, Tensor):
                for matrix, own in zip(matrices, like.new_zeros(count, *like.shape, device=device), strict=True):
                    setattr(matrix, name, own)
        super().__init__(matrices)
