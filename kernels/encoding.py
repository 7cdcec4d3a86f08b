"""Converts keys and values between the float types and uint8, which is laid out as OpenVINO's kernels read it."""

import torch
from torch import Tensor

from kvferry.kernels.operands import U8_HEADER

SMALLEST_SCALE = 1e-8


def recoded(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The last dimension is one head of one token. In uint8 that is a scale, a zero point, and a byte a value."""
    if data.dtype == dtype:
        return data
    if data.dtype == torch.uint8:
        header = data[..., :U8_HEADER].clone(memory_format=torch.contiguous_format).view(torch.float32)
        return ((data[..., U8_HEADER:] - header[..., 1:]) * header[..., :1]).to(dtype)
    if dtype != torch.uint8:
        return data.to(dtype)
    lowest, highest = data.float().aminmax(dim=-1, keepdim=True)
    scale = ((highest - lowest) / 255).clamp(min=SMALLEST_SCALE)
    header = torch.cat([scale, -lowest / scale], -1).view(torch.uint8)
    return torch.cat([header, ((data - lowest) / scale).round().clamp(0, 255).to(torch.uint8)], -1)
