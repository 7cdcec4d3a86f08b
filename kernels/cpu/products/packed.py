"""The weights of a quantized checkpoint, kept as its own codes and scales, for the scaled product."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from kvferry.kernels.contract import PackedShape
from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import F32, I8, I16, I32, Pointer, Value
from kvferry.kernels.cpu.products.coding import WIDE_GROUP, Coding, Slices
from kvferry.kernels.cpu.products.matrix import VECTORS_PER_ITEM, Arena
from kvferry.kernels.cpu.products.scaled_matrix import ScaledMatrix
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.operands import GROUP
from kvferry.kernels.packed import E2M1, SCALE_DTYPES, PackedRows
from kvferry.kernels.packing import SCALE_BYTES, Packing

EXPONENT_BITS = {"e4m3": 4, "e2m1": 2}
E2M1_AS_INTEGER = 512  # twice its value is a whole number, which a lookup puts in an operand's high byte


@dataclass(frozen=True, kw_only=True)
class PackedCoding(Coding):
    """Every code becomes an operand exactly: a 16-bit integer or a float."""

    packing: Packing

    @classmethod
    def of_packing(cls, target: Target, packing: Packing, dtype: torch.dtype) -> "PackedCoding":
        # e4m3 would need 19 bits, and e2m1 needs a lookup that SSE2 lacks.
        fits = packing.is_integer or (packing.element == "e2m1" and target.has("avx2"))
        in_integers = fits and dtype != torch.float32 and not target.is_arm
        return cls(packing.bits, 16 if in_integers else 32, packing=packing)

    @property
    def group(self) -> int:
        """It divides the checkpoint's, and is short enough for its operands to stay in the first-level cache."""
        return math.gcd(self.packing.group, WIDE_GROUP if self.packing.is_integer and not self.in_floats else GROUP)

    @property
    def has_lows(self) -> bool:
        return self.packing.zeros

    @property
    def ordered(self) -> bool:
        return self.packing.ordered

    @property
    def largest_input(self) -> int:
        """With e2m1's larger operands, a group's sum of larger inputs could overflow."""
        return super().largest_input // (1 if self.packing.is_integer else 2)

    def unpack(self, words: Value) -> Slices:
        if not self.in_floats:
            return super().unpack(words) if self.packing.is_integer else partial(_e2m1_as_integers, words)
        code, integers = words.code, self.packing.is_integer
        narrow = code.stack(I16, self.slices * code.lanes)  # the operands, in 16 bits
        for index in range(self.slices // 2):
            raised = words.viewed_as(I16) << 16 - (index + 1) * self.bits
            operands = self._slice(words, index) if integers else _as_float16(raised, self.packing.element)
            (narrow + 2 * index * code.lanes).store(operands)
        if not code.target.is_arm:  # x86 widens from memory in fewer operations than from half a register
            code.flush(narrow)

        def widened(index: int) -> Value:
            operands = (narrow + index * code.lanes).load()
            return operands.sitofp(F32) if integers else numerics.widen_subnormal(operands)

        return widened

    def read_factors(self, stored: Pointer, group: Value, factors: Pointer) -> None:
        """An item has its row scales, and then the scales and the zero points of each of the checkpoint's groups."""
        code, packing, width = group.code, self.packing, VECTORS_PER_ITEM * group.code.lanes
        sharing = packing.group // self.group or 1 << 40
        with code.when((group % sharing).equals(0)):
            size = SCALE_BYTES[packing.scale]
            scales = stored + (group // sharing * (size + packing.zeros) + 4 * packing.row_scales) * width
            for at in range(0, width, code.lanes):
                scale = self._scales(scales + at * size)
                if packing.row_scales:
                    scale *= (stored.of(F32) + at).load()
                (factors + at).store(scale * self._unit)
                if packing.zeros:
                    zeros = (scales + (size * width + at)).load().zext(I32).sitofp(F32)
                    (factors + (width + at)).store(zeros * scale * -1.0)

    @property
    def _unit(self) -> float:
        """The value of a code whose operand is 1."""
        if self.packing.is_integer:
            return 1.0
        return _float16_unit(self.packing.element) if self.in_floats else 1 / E2M1_AS_INTEGER

    def _scales(self, stored: Pointer) -> Value:
        kind = self.packing.scale
        scales = stored.of(numerics.stored_as(SCALE_DTYPES[kind])).load()
        if kind == "e8m0":
            return (scales.zext(I32) << 23).bitcast(F32)
        if kind == "e4m3":
            return numerics.widen_subnormal(_as_float16(scales.zext(I16) << 8, kind)) * _float16_unit(kind)
        return numerics.widen(scales, SCALE_DTYPES[kind])


def _as_float16(raised: Value, element: str) -> Value:
    """From a code in the top bits. Its exponent goes to the bottom of float16's, so its subnormals stay right."""
    bits, gap = 8 if element == "e4m3" else 4, 5 - EXPONENT_BITS[element]
    magnitude = (1 << bits - 1) - 1 << 16 - bits - gap
    return raised.shift_signed(gap) & magnitude - 0x8000


def _float16_unit(element: str) -> float:
    """Two to the difference of the exponents' biases."""
    return 2.0 ** (16 - (1 << EXPONENT_BITS[element] - 1))


def _e2m1_as_integers(words: Value, index: int) -> Value:
    code, halves = words.code, words.viewed_as(I16)
    codes = (halves << 8 - 4 * index if index < 3 else halves >> 4) & 0x0F00
    table = code.constants([int(2 * value) for value in E2M1] * (code.lanes // 4), I8)
    name = "avx512.pshuf.b.512" if code.lanes == 16 else "avx2.pshuf.b"
    return code.call(f"llvm.x86.{name}", table.ir.type, table.ir, codes.viewed_as(I8).ir).viewed_as(I32)


class PackedMatrix(ScaledMatrix):
    def __init__(self, shape: PackedShape, target: Target, arena: Arena) -> None:
        packing = self.packing = shape.packing
        coding = PackedCoding.of_packing(target, packing, shape.dtype)
        super().__init__(
            shape.outputs, shape.inputs, shape.dtype, shape.gated, target.lanes, coding, shape.columns, arena
        )
        width, size, groups = VECTORS_PER_ITEM * self.lanes, SCALE_BYTES[packing.scale], packing.groups(shape.columns)
        start = 4 * packing.row_scales * width
        length = start + groups * (size + packing.zeros) * width
        self.factors = arena.take(self.items * length, torch.uint8).view(self.items, length)
        by_group = self.factors[:, start:].unflatten(-1, (groups, -1))
        self._row_scales = self.factors[:, :start].view(torch.float32)  # [item, output]
        # Both are [item, output, group].
        self._scales = by_group[..., : size * width].view(SCALE_DTYPES[packing.scale]).transpose(1, 2)
        self._zeros = by_group[..., size * width :].transpose(1, 2)
        if packing.ordered:
            self.order = torch.zeros(self.groups * coding.group, dtype=torch.int32)

    def fill_packed(self, first: int, rows: PackedRows, part: int = 0) -> None:
        levels = rows.codes
        if self.packing.is_integer and not self.packing.zeros:
            levels = levels ^ self.packing.midpoint  # as signed numbers, they need no zero point
        if padding := self.groups * self.coding.group - levels.shape[1]:
            levels = functional.pad(levels, (0, padding))
        items, vectors, lanes = self.fill_levels(first, levels.unflatten(1, (self.groups, -1)), part)
        for target, source in zip((self._scales, self._zeros, self._row_scales), rows[1:], strict=True):
            if source is not None:
                target[items, vectors * self.lanes + lanes] = source

    def fill_order(self, order: Tensor) -> None:
        assert self.order is not None and int(order.min()) >= 0 and int(order.max()) < self.inputs
        self.order[: len(order)] = order
