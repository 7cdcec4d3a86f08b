"""Describes how a quantized checkpoint's matrix is stored, whatever its scheme. It doesn't import torch."""

from typing import Literal, NamedTuple

Element = Literal["e4m3", "uint8", "uint4", "e2m1"]
ScaleType = Literal["float32", "float16", "bfloat16", "e4m3", "e8m0"]
Use = Literal["linear", "experts", "embed"]  # the operation that reads a matrix

SCALE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "e4m3": 1, "e8m0": 1}
GROUP_MULTIPLE = 16


class Packing(NamedTuple):
    """A weight is `(value of its code - zero point) * scale * row scale`.

    Each output has its own scales: one that a checkpoint gives for a tensor or a block is repeated for every row.
    """

    element: Element
    # Neighbouring columns that share a scale and a zero point: a multiple of 16, and a row's last group may be short.
    # 0 is the whole row, and its scale is then float32.
    group: int = 0
    scale: ScaleType = "float32"
    zeros: bool = False  # integers only. Without them, the zero point is 8 or 128.
    row_scales: bool = False  # a second level of scale, in float32
    ordered: bool = False  # column n multiplies input `order[n]`, and there may be more columns than inputs
    fp8_inputs: bool = False  # the checkpoint was made for products that round their inputs to e4m3

    @property
    def bits(self) -> int:
        return 4 if self.element in ("uint4", "e2m1") else 8

    @property
    def is_integer(self) -> bool:
        return self.element in ("uint8", "uint4")

    @property
    def midpoint(self) -> int:
        """The code of 0, where there are no zero points."""
        return 1 << self.bits - 1 if self.is_integer else 0

    def groups(self, columns: int) -> int:
        return -(-columns // self.group) if self.group else 1

    def row_bytes(self, columns: int) -> int:
        factors = self.groups(columns) * (SCALE_BYTES[self.scale] + self.zeros) + 4 * self.row_scales
        return -(-columns * self.bits // 8) + factors


# One of each kind that checkpoints have, for checks that have no model at hand.
SAMPLES = {
    "fp8": Packing("e4m3", fp8_inputs=True),
    "fp8_blocks": Packing("e4m3", 128, fp8_inputs=True),
    "int8": Packing("uint8"),
    "int8_groups": Packing("uint8", 64, "bfloat16", zeros=True),
    "int4": Packing("uint4", 128, "bfloat16"),
    "awq": Packing("uint4", 128, "float16", zeros=True),
    "gptq_ordered": Packing("uint4", 32, "float16", zeros=True, ordered=True),
    "mxfp4": Packing("e2m1", 32, "e8m0"),
    "nvfp4": Packing("e2m1", 16, "e4m3", row_scales=True),
}
