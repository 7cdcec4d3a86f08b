"""Quantized weights, which the reference widens again for each product."""

import torch
from torch import Tensor

from kvferry.kernels.contract import Matrix
from kvferry.kernels.operands import GROUP
from kvferry.kernels.quantization import Rounded, quantize


class QuantizedMatrix(Matrix):
    def __init__(
        self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, bits: int, device: torch.device
    ) -> None:
        super().__init__(outputs, inputs, dtype, gated)
        self.bits, size = bits, (outputs * (1 + gated), -(-inputs // GROUP))
        self._levels = torch.zeros(*size, GROUP * bits // 8, dtype=torch.int8, device=device)
        self._factors = torch.zeros(*size, 1 if bits == 8 else 2, dtype=torch.bfloat16, device=device)
        self.bias = torch.zeros(size[0], dtype=dtype, device=device)

    @property
    def weight(self) -> Tensor:
        levels = self._levels if self.bits == 8 else torch.cat([self._levels & 15, self._levels >> 4 & 15], -1)
        return Rounded(levels.float(), *self._factors.float().split(1, -1)).weights(self.inputs).to(self.dtype)

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        levels, scales, lows = quantize(rows.to(self.dtype), self.bits)
        own, numbers = slice(part * self.outputs + first, part * self.outputs + first + len(rows)), levels.char()
        self._levels[own] = numbers if lows is None else numbers[..., : GROUP // 2] | numbers[..., GROUP // 2 :] << 4
        self._factors[own] = scales if lows is None else torch.cat([scales, lows], -1)

    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        self.bias.narrow(0, part * self.outputs + first, len(values)).copy_(values)
