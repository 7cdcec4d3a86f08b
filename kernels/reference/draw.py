"""Gumbel-max sampling."""

import torch
from torch import Tensor

from kvferry.kernels.operands import NOISE_MIX, Draw

WORD = 0xFFFFFFFF


def gumbel_noise(key: int | Tensor, ids: Tensor) -> Tensor:
    bits = _mix((_mix(ids ^ (key & WORD)) + (key >> 32)) & WORD)
    uniform = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    # log1p keeps the resolution near 0, which is where an unlikely token wins.
    return -torch.log(-torch.log1p(-uniform))


def _mix(bits: Tensor) -> Tensor:
    for shift, multiplier in NOISE_MIX:
        bits = ((bits ^ (bits >> shift)) * multiplier) & WORD
    return bits


def draw_token(logits: Tensor, draw: Draw) -> int:
    if draw.temperature == 0:
        return int(logits.argmax())
    scaled = ((logits - logits.max()) / draw.temperature).masked_fill(logits < draw.floor, -torch.inf)
    if draw.top_p < 1:
        ordered = scaled.sort(descending=True).values
        mass = ordered.softmax(-1)
        kept = max(1, int((mass.cumsum(-1) - mass < draw.top_p).sum()))
        scaled = scaled.masked_fill(scaled < ordered[kept - 1], -torch.inf)
    return int((scaled + gumbel_noise(draw.key, torch.arange(len(logits), device=logits.device))).argmax())
