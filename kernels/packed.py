"""Some rows of a packed matrix, as a back end is given them, and the weights that they stand for."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvferry.kernels.packing import Packing, ScaleType

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)  # by code
E4M3_MAX = 448.0
SCALE_DTYPES: dict[ScaleType, torch.dtype] = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e4m3": torch.uint8,
    "e8m0": torch.uint8,
}


class PackedRows(NamedTuple):
    """Its tensors are contiguous, and all on the host or all on the back end's device."""

    codes: Tensor  # uint8 [rows, columns], one weight in each byte even if it has 4 bits
    scales: Tensor  # [rows, groups], of `SCALE_DTYPES`: a scale of 8 bits comes as its byte. It may be negative.
    zeros: Tensor | None = None  # uint8 [rows, groups], within the range of the codes
    row_scales: Tensor | None = None  # float32 [rows]

    def select(self, rows: slice | Tensor) -> "PackedRows":
        return PackedRows._make(None if each is None else each[rows] for each in self)


def code_values(codes: Tensor, packing: Packing) -> Tensor:
    """In float32, before any zero point."""
    if packing.element == "e2m1":
        # Its three low bits, put at the top of float16's mantissa and the bottom of its exponent, are 2**-14 of it.
        bits = codes.to(torch.int16)
        return ((bits & 7) << 9 | (bits & 8) << 12).view(torch.float16).float() * 2**14
    return (codes.view(torch.float8_e4m3fn) if packing.element == "e4m3" else codes).float()


def scale_values(scales: Tensor, packing: Packing) -> Tensor:
    """In float32."""
    narrow = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}.get(packing.scale)
    return (scales.view(narrow) if narrow else scales).float()


def dequantize(rows: PackedRows, packing: Packing) -> Tensor:
    """float32 [rows, columns]"""
    columns = rows.codes.shape[1]

    def spread(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(packing.group, 1)[:, :columns] if packing.group else by_group

    scales = scale_values(rows.scales, packing)
    if rows.row_scales is not None:
        scales = scales * rows.row_scales[:, None]
    zeros = packing.midpoint if rows.zeros is None else spread(rows.zeros)
    return (code_values(rows.codes, packing) - zeros) * spread(scales)


def in_input_order(weights: Tensor, order: Tensor | None, inputs: int) -> Tensor:
    """From [rows, columns] to [rows, inputs]. Columns of padding hold zeros, so they add nothing."""
    return weights if order is None else weights.new_zeros(len(weights), inputs).index_add_(1, order, weights)


def round_to_fp8(weights: Tensor) -> PackedRows:
    """For `Packing("e4m3")`: each row's largest weight becomes the largest code."""
    weights = weights.float()
    scales = (weights.abs().amax(1, keepdim=True) / E4M3_MAX).clamp_(min=torch.finfo(torch.float32).tiny)
    codes = (weights / scales).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return PackedRows(codes.view(torch.uint8).contiguous(), scales)
