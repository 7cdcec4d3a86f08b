"""Weights packed for the integer product.

The words are [vector, half, item, group, word, lane]: an item is four vectors of outputs, and each half of each
vector's words lies in a region of its own. A core then reads eight long streams, which gets it half as much again
from memory as one does.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvferry.kernels.cpu.emit import I8, I16, I32, Value
from kvferry.kernels.cpu.products.matrix import VECTORS_PER_ITEM, Arena, CpuMatrix
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.operands import GROUP
from kvferry.kernels.quantization import SMALLEST_SCALE, Rounded, grouped, quantize

HALVES = 2
STREAMS = VECTORS_PER_ITEM * HALVES
PAGE_WORDS = 1024
EXPONENT = 0x7F800000  # of a float32
WIDE_GROUP = 64
# Two groups no longer than this, as vectors, have a dot product that fits 32 bits.
LONGEST_WIDE_GROUP = 46_300


@dataclass(frozen=True)
class Coding:
    """How a processor multiplies weights of `bits` bits. The inputs are rounded to `operand_bits`.

    A dot-product instruction multiplies the two or four small integers of each 32-bit lane, and adds them up.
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

    def unpack(self, words: Value, index: int) -> Value:
        """One slice, as operands."""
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


class IntegerMatrix(CpuMatrix):
    def __init__(
        self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, lanes: int, coding: Coding, arena: Arena
    ) -> None:
        super().__init__(outputs, inputs, dtype, gated, lanes, VECTORS_PER_ITEM)
        self.coding, self.groups = coding, -(-inputs // coding.group)
        size = (self.items, self.groups, coding.words // HALVES, lanes)
        length = size[0] * size[1] * size[2] * lanes
        # Streams start at different places of a page, or they would compete for the same sets of the cache.
        self.stream_words = length + (PAGE_WORDS // STREAMS - length) % PAGE_WORDS
        self.data = arena.take(STREAMS * self.stream_words, torch.int32)
        factors = (self.items, self.groups, 1 + coding.has_lows, VECTORS_PER_ITEM, lanes)  # scales, then lows
        self.factors = arena.take(torch.Size(factors).numel(), torch.bfloat16)
        # Both views are [item, vector, lane, group, ...].
        streams = self.data.view(VECTORS_PER_ITEM, HALVES, -1)[..., :length].unflatten(-1, size)
        self._words = streams.permute(2, 0, 5, 3, 1, 4)
        self._factors = self.factors.view(factors).permute(0, 3, 4, 1, 2)

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        rows = rows.to(self.dtype)
        levels, *factors = _as_int16(rows, self.coding) if self.coding.bits == 16 else quantize(rows, self.coding.bits)
        vectors, lanes = self.places(first, len(rows), part)
        places = (vectors // VECTORS_PER_ITEM, vectors % VECTORS_PER_ITEM, lanes)
        self._words[places] = _packed(levels, self.coding).unflatten(-1, (HALVES, -1))
        self._factors[places] = torch.cat([each for each in factors if each is not None], -1).bfloat16()


def _as_int16(weights: Tensor, coding: Coding) -> Rounded:
    """The scale is a power of two, so a bfloat16 loses bits only if it is tiny beside the rest of its group."""
    groups = grouped(weights, coding.group)
    by_length = torch.linalg.vector_norm(groups, dim=-1, keepdim=True) / LONGEST_WIDE_GROUP
    largest = torch.maximum(groups.amax(-1, keepdim=True), -groups.amin(-1, keepdim=True))
    least = torch.maximum(by_length, largest / 32767).clamp_(min=SMALLEST_SCALE)
    scales = ((2 * least).view(torch.int32) & EXPONENT).view(torch.float32)
    return Rounded(groups.div_(scales).round_(), scales)


def _packed(levels: Tensor, coding: Coding) -> Tensor:
    """[outputs, groups, words]. Each slice of a word holds the weights of neighbouring inputs."""
    numbers = levels.to(torch.int16)
    if coding.slices > 1:
        slices = (numbers & (1 << coding.bits) - 1).unflatten(-1, (coding.words, coding.slices, -1)).unbind(-2)
        numbers = sum((each << index * coding.bits for index, each in enumerate(slices[1:], 1)), slices[0]).flatten(-2)
    if coding.operand_bits == 8:
        numbers = (numbers + coding.offset).to(torch.uint8)
    return numbers.view(torch.int32)
