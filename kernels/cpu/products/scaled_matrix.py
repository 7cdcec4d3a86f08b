"""Weights laid out for the scaled product: small numbers, with a scale for each group of them.

The words are [vector, half, item, group, word, lane]: an item is four vectors of outputs, and each half of each
vector's words lies in a region of its own. A core then reads eight long streams, which gets it half as much again
from memory as one does.
"""

import torch
from torch import Tensor

from kvferry.kernels.cpu.products.coding import Bfloat16Coding, Coding
from kvferry.kernels.cpu.products.matrix import VECTORS_PER_ITEM, Arena, CpuMatrix
from kvferry.kernels.quantization import SMALLEST_SCALE, Rounded, grouped, quantize

HALVES = 2
STREAMS = VECTORS_PER_ITEM * HALVES
STAGGER_WORDS = 1024 // STREAMS  # of a page
EXPONENT = 0x7F800000  # of a float32
# Two groups no longer than this, as vectors, have a dot product that fits 32 bits.
LONGEST_WIDE_GROUP = 46_300


class ScaledMatrix(CpuMatrix):
    factors: Tensor  # [item, what its coding's `read_factors` reads]
    order: Tensor | None = None  # int32, the input that each column multiplies

    def __init__(
        self,
        outputs: int,
        inputs: int,
        dtype: torch.dtype,
        gated: bool,
        lanes: int,
        coding: Coding,
        columns: int,
        arena: Arena,
    ) -> None:
        super().__init__(outputs, inputs, dtype, gated, lanes, VECTORS_PER_ITEM)
        self.coding, self.groups = coding, -(-columns // coding.group)
        size = (self.items, self.groups, coding.words // HALVES)
        length = size[0] * size[1] * size[2] * lanes
        # Streams start at different places of a page, or they would compete for the same sets of the cache.
        self.stream_words = length + (STAGGER_WORDS - length) % (2 * STAGGER_WORDS)
        self.data = arena.take(STREAMS * self.stream_words, torch.int32)
        streams = self.data.view(VECTORS_PER_ITEM, HALVES, -1)[..., :length]
        if coding.in_floats:  # each half of a vector becomes a vector of floats, so it needs a piece of every lane
            streams = streams.view(torch.int16)
        # [item, vector, lane, group, half, word, piece]
        self._words = streams.unflatten(-1, (*size, -1, lanes)).permute(2, 0, 6, 3, 1, 4, 5)

    def fill_levels(self, first: int, levels: Tensor, part: int) -> tuple[Tensor, ...]:
        """From [outputs, groups, group]. Returns each output's item, vector and lane."""
        vectors, lanes = self.places(first, len(levels), part)
        places = (vectors // VECTORS_PER_ITEM, vectors % VECTORS_PER_ITEM, lanes)
        self._words[places] = _packed(levels, self.coding).view(self._words.dtype).view(-1, *self._words.shape[3:])
        return places


class IntegerMatrix(ScaledMatrix):
    """It rounds the floats that it is filled with."""

    def __init__(
        self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, lanes: int, coding: Coding, arena: Arena
    ) -> None:
        super().__init__(outputs, inputs, dtype, gated, lanes, coding, inputs, arena)
        size = (self.items, self.groups, 1 + coding.has_lows, VECTORS_PER_ITEM, lanes)  # scales, then lows
        self.factors = arena.take(torch.Size(size).numel(), torch.bfloat16).view(self.items, -1)
        self._factors = self.factors.view(size).permute(0, 3, 4, 1, 2)

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        rows = rows.to(self.dtype)
        levels, *factors = _as_int16(rows, self.coding) if self.coding.bits == 16 else quantize(rows, self.coding.bits)
        places = self.fill_levels(first, levels, part)
        self._factors[places] = torch.cat([each for each in factors if each is not None], -1).bfloat16()


class Bfloat16Matrix(ScaledMatrix):
    def __init__(self, outputs: int, inputs: int, gated: bool, lanes: int, arena: Arena) -> None:
        super().__init__(outputs, inputs, torch.bfloat16, gated, lanes, Bfloat16Coding(), inputs, arena)
        self.factors = torch.empty(self.items, 0)

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        self.fill_levels(first, grouped(rows.to(self.dtype), self.coding.group).bfloat16().view(torch.int16), part)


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
    if (count := min(coding.operand_bits, 16) // coding.bits) > 1:
        slices = (numbers & (1 << coding.bits) - 1).unflatten(-1, (coding.words, count, -1)).unbind(-2)
        numbers = sum((each << index * coding.bits for index, each in enumerate(slices[1:], 1)), slices[0]).flatten(-2)
    if coding.operand_bits == 8:
        numbers = (numbers + coding.offset).to(torch.uint8)
    return numbers.view(torch.int32)
