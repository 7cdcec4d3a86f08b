"""Routed experts with fixed shapes and no sort, which Neuron's compiler lacks."""

import torch
from torch import Tensor

from kvferry.kernels.contract import Matrix, MatrixStack
from kvferry.kernels.neuron.attention import HIDDEN
from kvferry.kernels.operands import Routing
from kvferry.kernels.reference.backend import activate_expert


class XlaStack(MatrixStack):
    """Filled on the host, and uploaded as one tensor as soon as it is whole."""

    def __init__(
        self, count: int, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, device: torch.device
    ) -> None:
        self.weight = torch.zeros(count, outputs * (1 + gated), inputs, dtype=dtype)
        self._host_bias = torch.zeros(self.weight.shape[:2], dtype=dtype)
        self.bias, self._device, self._missing = self._host_bias.to(device), device, self._host_bias.numel()
        super().__init__([_Expert(self, number, gated) for number in range(count)])

    def fill(self, expert: int, first: int, rows: Tensor) -> None:
        self.weight[expert, first : first + len(rows)] = rows
        self._missing -= len(rows)
        if not self._missing:
            self.weight = self.weight.to(self._device)

    def fill_bias(self, expert: int, first: int, values: Tensor) -> None:
        self._host_bias[expert, first : first + len(values)] = values
        self.bias = self._host_bias.to(self._device)


class _Expert(Matrix):
    def __init__(self, stack: XlaStack, number: int, gated: bool) -> None:
        _, height, inputs = stack.weight.shape
        super().__init__(height // (1 + gated), inputs, stack.weight.dtype, gated)
        self._stack, self._number = stack, number

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        self._stack.fill(self._number, part * self.outputs + first, rows)

    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        self._stack.fill_bias(self._number, part * self.outputs + first, values)


def experts(x: Tensor, scores: Tensor, up: XlaStack, down: XlaStack, routing: Routing) -> Tensor:
    """A few rows gather their experts' weights. With more, every expert runs on every row."""
    rows, count = scores.shape
    chosen, is_chosen = _top(scores.float(), routing.top_k)
    weights = (scores.float().masked_fill(~is_chosen, HIDDEN) if routing.renormalize else scores.float()).softmax(-1)
    weights = weights if routing.scales is None else weights * routing.scales
    if rows * routing.top_k < count:
        parts = torch.einsum("rh,rkwh->rkw", x, up.weight[chosen]) + up.bias[chosen]
        inner = _activated(parts, routing) * weights.gather(1, chosen)[..., None].to(x.dtype)
        y = torch.einsum("rkw,rkhw->rh", inner, down.weight[chosen])
    else:
        parts = torch.einsum("rh,ewh->rew", x, up.weight) + up.bias
        inner = _activated(parts, routing) * weights[..., None].to(x.dtype)
        # An expert that wasn't chosen may overflow, and a weight of 0 doesn't cancel that.
        y = torch.einsum("rew,ehw->rh", inner.masked_fill(~is_chosen[..., None], 0), down.weight)
    return y + weights.masked_fill(~is_chosen, 0).to(x.dtype) @ down.bias


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's best experts: their numbers, [rows, count], and a mask, [rows, experts]."""
    numbers, chosen = torch.arange(scores.shape[1]).to(scores.device), []
    is_chosen = torch.zeros_like(scores, dtype=torch.bool)
    for _ in range(count):
        chosen.append(scores.masked_fill(is_chosen, HIDDEN).argmax(-1, keepdim=True))
        is_chosen = is_chosen | (numbers == chosen[-1])
    return torch.cat(chosen, 1), is_chosen


def _activated(parts: Tensor, routing: Routing) -> Tensor:
    rows, count, width = parts.shape
    return activate_expert(parts.reshape(rows * count, width), routing.activation).reshape(rows, count, -1)
