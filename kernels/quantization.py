"""Rounds weights to integers, in groups of neighbouring inputs that share a scale."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvferry.kernels.operands import GROUP

REFITS = 2  # on SmolLM2-135M they take a fifth off int4's divergence from the original
SMALLEST_SCALE = 2.0**-100


class Rounded(NamedTuple):
    """A weight is level * scale + low. All are float32, and scales and lows are exact in bfloat16."""

    levels: Tensor  # [outputs, groups, group]
    scales: Tensor  # [outputs, groups, 1]
    lows: Tensor | None = None

    def weights(self, inputs: int) -> Tensor:
        values = self.levels * self.scales
        return (values if self.lows is None else values + self.lows).flatten(1)[:, :inputs]


def grouped(weights: Tensor, size: int) -> Tensor:
    """A float32 copy, [outputs, groups, size], padded with zeros."""
    if padding := -weights.shape[1] % size:
        weights = functional.pad(weights, (0, padding))
    return weights.to(torch.float32, memory_format=torch.contiguous_format, copy=True).view(len(weights), -1, size)


def quantize(weights: Tensor, bits: int) -> Rounded:
    """8 bits are -127 to 127. 4 bits are 0 to 15, from the group's own low."""
    groups = grouped(weights, GROUP)
    if bits == 8:
        scales = _storable(groups.abs().amax(-1, keepdim=True) / 127)
        return Rounded(groups.div_(scales).round_().clamp_(-127, 127), scales)

    def nearest(scales: Tensor, lows: Tensor) -> Rounded:
        lows = lows.bfloat16().float()
        return Rounded((groups - lows).div_(scales).round_().clamp_(0, 15), scales, lows)

    lowest, means = groups.amin(-1, keepdim=True), groups.mean(-1, keepdim=True)
    result = nearest(_storable((groups.amax(-1, keepdim=True) - lowest) / 15), lowest)
    for _ in range(REFITS):  # the line through (level, weight) by least squares
        middle = result.levels.mean(-1, keepdim=True)
        spread = result.levels.sub_(middle)
        slopes = (spread * groups).sum(-1, keepdim=True) / spread.square_().sum(-1, keepdim=True).clamp_(min=1e-6)
        scales = _storable(slopes)
        result = nearest(scales, means - scales * middle)
    return result


def bytes_per_weight(bits: int) -> float:
    return bits / 8 + (2 if bits == 8 else 4) / GROUP


def _storable(scales: Tensor) -> Tensor:
    return scales.clamp_(min=SMALLEST_SCALE).bfloat16().float()
