"""How the scaled product turns the words of a matrix into operands, and multiplies them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import I8, I16, I32, Pointer, Value
from kvferry.kernels.cpu.products.matrix import VECTORS_PER_ITEM
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.operands import GROUP

WIDE_GROUP = 64

Slices = Callable[[int], Value]  # gives each slice of a vector of words, as operands


@dataclass(frozen=True)
class Coding:
    """How a processor multiplies weights of `bits` bits. The inputs are rounded to `operand_bits`.

    A dot-product instruction multiplies the two or four small integers of each 32-bit lane, and adds them up.
    Operands of 32 bits are floats.
    """

    bits: int
    operand_bits: int
    offset: int = 0  # added to the stored weights, for an instruction that wants them unsigned

    @classmethod
    def of(cls, target: Target, bits: int) -> "Coding":
        if bits == 16 or not (target.has_vnni or target.has("dotprod")):
            return cls(bits, 16)
        return cls(bits, 8, 128 if bits == 8 and target.has_vnni else 0)

    @property
    def group(self) -> int:
        """Inputs that share a scale."""
        return WIDE_GROUP if self.bits == 16 else GROUP

    @property
    def has_lows(self) -> bool:
        return self.bits == 4

    @property
    def ordered(self) -> bool:
        """Whether the matrix lists the input that each column multiplies."""
        return False

    @property
    def in_floats(self) -> bool:
        return self.operand_bits == 32

    @property
    def largest_input(self) -> int:
        return (1 << self.operand_bits - 1) - 1

    @property
    def words(self) -> int:
        """That hold one output's weights for a group."""
        return self.group * self.bits // 32

    @property
    def slices(self) -> int:
        """Weights in the place of one operand. A word serves this many instructions."""
        return self.operand_bits // self.bits

    @property
    def operand_words(self) -> int:
        """That hold one row's inputs for a group."""
        return self.words * self.slices

    @property
    def record_words(self) -> int:
        """One group of one row: its integers, their scale, and their scaled sum times what the product needs of it."""
        return self.operand_words + 2

    @property
    def unpacks_once(self) -> bool:
        """Whether unpacking costs enough for several tiles of rows to share it."""
        return self.slices > 1 and self.operand_bits > 8

    def read_factors(self, stored: Pointer, group: Value, factors: Pointer) -> None:
        """From an item's bytes, a group's scales and then its lows. The groups are read in order."""
        lanes = group.code.lanes
        count = (1 + self.has_lows) * VECTORS_PER_ITEM * lanes
        for at in range(0, count, lanes):
            (factors + at).store(numerics.widen((stored.of(I16) + (group * count + at)).load(), torch.bfloat16))

    def unpack(self, words: Value) -> Slices:
        return partial(self._slice, words)

    def _slice(self, words: Value, index: int) -> Value:
        if self.slices == 1:
            return words
        if self.operand_bits == 8:
            return (words >> index * self.bits) & 0x0F0F0F0F
        # Shifts alone: with 16 registers, a mask would push a sum out.
        raised = words.viewed_as(I16) << 16 - (index + 1) * self.bits
        lowered = raised >> 16 - self.bits if self.has_lows else raised.shift_signed(16 - self.bits)
        return lowered.viewed_as(I32)

    def multiply_add(self, inputs: Value, weights: Value, sums: Value) -> Value:
        code, kind = sums.code, sums.ir.type
        target, width = code.target, 32 * code.lanes
        if target.has_vnni:
            # The saturating form, though nothing overflows: LLVM would split the other into two instructions.
            name = "vpdpbusd" if self.operand_bits == 8 else "vpdpwssds"
            return code.call(f"llvm.x86.avx512.{name}.{width}", kind, sums.ir, weights.ir, inputs.ir)
        if self.operand_bits == 8:
            operands = (each.viewed_as(I8).ir for each in (weights, inputs))
            return code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", kind, sums.ir, *operands)
        if target.is_arm:
            low, high = ([(each << shift).shift_signed(16) for each in (weights, inputs)] for shift in (16, 0))
            return sums + low[0] * low[1] + high[0] * high[1]
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[width]
        return sums + code.call(f"llvm.x86.{name}", kind, weights.viewed_as(I16).ir, inputs.viewed_as(I16).ir)


@dataclass(frozen=True)
class Bfloat16Coding(Coding):
    """For AMX, which multiplies bfloat16 as it is, so there are no scales.

    An input becomes two of them: the nearest, and what that leaves. Together they keep 16 of its bits.
    """

    bits: int = 16
    operand_bits: int = 16

    @property
    def record_words(self) -> int:
        return 2 * self.operand_words

    def read_factors(self, stored: Pointer, group: Value, factors: Pointer) -> None:
        pass
