"""The weights on a GPU."""

import torch
from torch import Tensor

from kvferry.kernels.contract import MatrixStack
from kvferry.kernels.reference.backend import DenseMatrix

NOWHERE = torch.device("meta")


class CudaMatrix(DenseMatrix):
    biased = False

    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        super().fill_bias(first, values, part)
        self.biased = True


class CudaStack(MatrixStack):
    """Its matrices are views of one tensor, so that a kernel finds each by its number."""

    def __init__(
        self, count: int, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, device: torch.device
    ) -> None:
        self.weight = torch.zeros(count, outputs * (1 + gated), inputs, dtype=dtype, device=device)
        self.bias = torch.zeros(count, outputs * (1 + gated), dtype=dtype, device=device)
        matrices = [DenseMatrix(outputs, inputs, dtype, gated, NOWHERE) for _ in range(count)]
        for matrix, weight, bias in zip(matrices, self.weight, self.bias, strict=True):
            matrix.weight, matrix.bias = weight, bias
        super().__init__(matrices)
