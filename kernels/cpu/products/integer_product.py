"""The matrix product in integers, of which a processor multiplies two or four in the time of one float.

Each row's inputs are rounded first, in groups with a scale each. A group's dot product is exact, and the groups are
added up in order, so a row's result doesn't depend on the rows beside it.
"""

from functools import reduce
from typing import Any, Generic, NamedTuple

import torch

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import CACHE_LINE, F32, I8, I16, I32, I64, VOID, Code, Pointer, Value
from kvferry.kernels.cpu.products.integer_matrix import EXPONENT, HALVES, LONGEST_WIDE_GROUP, Coding
from kvferry.kernels.cpu.products.matrix import VECTORS_PER_ITEM
from kvferry.kernels.cpu.products.product import Product
from kvferry.kernels.cpu.program import OperationCode, T, item_rows
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.cpu.tiles import TILE_ROWS, Tile, row_tiles
from kvferry.kernels.operands import Activation, Clamp
from kvferry.kernels.quantization import SMALLEST_SCALE

BLOCK_ROWS = 48  # their sums stay in the first-level cache, beside one group's weights
AHEAD_WORDS = 256  # of each stream
PREFETCH_FROM_ROWS = 2  # for one row, the processor prefetches better by itself


class RoundArguments(NamedTuple, Generic[T]):
    x: T
    y: T  # [group, row, record]
    inputs: T


class WeightArguments(NamedTuple, Generic[T]):
    factors: T
    groups: T
    stream_words: T


def record_words(coding: Coding) -> int:
    """One group of one row: its integers, their scale, and their scaled sum times what the product needs of it."""
    return coding.operand_words + 2


def round_inputs(module: Any, target: Target, coding: Coding, top_k: int = 0) -> None:
    """With `top_k`, each row goes to that many places, which one more argument lists."""
    code = OperationCode(module, target)
    given = code.read(RoundArguments[Value])
    places = code.record.as_pointer(I64)[0].as_pointer(I32)
    padded, whole = code.stack(F32, coding.group), given.inputs // coding.group

    def round_group(x: Pointer, row: Value, group: Value) -> None:
        values = [(x + at).load() for at in range(0, coding.group, code.lanes)]
        scale = _scale_for(values, coding)
        inverse, operand = 1.0 / scale, I8 if coding.operand_bits == 8 else I16
        raised = [code.fma(each, inverse, numerics.ROUNDER) for each in values]
        total = reduce(Value.__add__, (each - numerics.ROUNDER for each in raised)).fold(Value.__add__)
        for place in [places[row * top_k + choice] for choice in range(top_k)] or [row]:
            y = given.y.as_pointer(F32) + (group * code.count * (top_k or 1) + place) * record_words(coding)
            for index, each in enumerate(raised):
                (y.of(operand) + index * code.lanes).store(each.bitcast(I32).trunc(operand))
            y[coding.operand_words] = scale
            if coding.offset or coding.has_lows:
                y[coding.operand_words + 1] = total * scale * float(-coding.offset or 1)

    for row in item_rows(code):
        x = given.x.as_pointer(F32) + row * given.inputs
        with code.loop(0, whole) as group:
            round_group(x + group * coding.group, row, group)
        with code.when(whole * coding.group < given.inputs):
            for at in range(0, coding.group, code.lanes):
                column = whole * coding.group + at
                (padded + at).store((x + column).load(code.lane_numbers(column) < given.inputs.trunc(I32)))
            round_group(padded, row, whole)
    code.finish()


def _scale_for(values: list[Value], coding: Coding) -> Value:
    """Not finite if any value isn't, so that such a fault shows in the result."""
    code = values[0].code
    sizes = reduce(code.max, (each.bitcast(I32) & 0x7FFFFFFF for each in values))  # as integers, NaN is largest
    least = sizes.fold(code.max).bitcast(F32) * (1 / (2 ** (coding.operand_bits - 1) - 1))
    least = code.max(code.value(SMALLEST_SCALE), least)
    if coding.bits < 16:
        return least
    squares = reduce(lambda total, each: code.fma(each, each, total), values[1:], values[0] * values[0])
    by_length = code.intrinsic("sqrt", squares.fold(Value.__add__)) * (1 / LONGEST_WIDE_GROUP)
    # A power of two, so that the larger values keep all their bits if they have few.
    return ((code.max(by_length, least) * 2.0).bitcast(I32) & EXPONENT).bitcast(F32)


def integer_product(
    module: Any,
    target: Target,
    coding: Coding,
    activation: Activation | Clamp | None,
    gated: bool,
    routed: bool = False,
) -> None:
    _sums_function(module, target, coding)
    code = OperationCode(module, target)
    product, width = Product(code, activation, gated, routed), VECTORS_PER_ITEM * code.lanes
    given = product.given
    weights = code.read(WeightArguments[Value])
    first, end, sums = product.first, product.end, code.stack(F32, BLOCK_ROWS * width)
    with code.loop(0, (end - first) * width, code.lanes) as at:
        (sums + at).store(code.spread(0.0))
    before = product.item * weights.groups
    arguments = (
        end - first,
        weights.groups,
        given.x + first * (4 * record_words(coding)),
        product.rows * record_words(coding),
        given.weights + before * (4 * coding.words // HALVES * code.lanes),
        weights.stream_words,
        product.own(weights.factors) + before * (2 * (1 + coding.has_lows) * width),
        sums.address,
    )
    code.call("sums", VOID, *(each.ir for each in arguments))
    with code.loop(first, end) as row:
        product.finish(sums + (row - first) * width, row, product.item * VECTORS_PER_ITEM, VECTORS_PER_ITEM)
    code.finish()


def _sums_function(module: Any, target: Target, coding: Coding) -> None:
    """Group by group, so that each weight comes from memory once and then from the first-level cache.

    A function of its own, or else the activation's constants would take registers from the sums.
    """
    code = Code(module, target, "sums", 8)
    code.function.attributes.add("noinline")
    rows, groups, x, x_stride, weights, stream_words, stored_factors, sums = code.arguments
    width, slab = VECTORS_PER_ITEM * code.lanes, coding.words // HALVES * code.lanes
    factors = code.stack(F32, (1 + coding.has_lows) * width)
    with code.loop(0, groups) as group:
        stored = stored_factors.as_pointer(I16) + group * ((1 + coding.has_lows) * width)
        for at in range(0, (1 + coding.has_lows) * width, code.lanes):
            (factors + at).store(numerics.widen((stored + at).load(), torch.bfloat16))
        start = weights.as_pointer(I32) + group * slab
        for row, count in row_tiles(code, code.value(0), rows):
            records = x.as_pointer(F32) + (group * x_stride + row * record_words(coding))
            for height in code.cases(count, range(1, TILE_ROWS + 1)):
                together = VECTORS_PER_ITEM if Tile.fits(target, height, VECTORS_PER_ITEM) else 2
                with code.loop(0, VECTORS_PER_ITEM, together) as vector:
                    tile = Tile(code, height, together, coding.multiply_add)
                    _multiply(tile, coding, records, start + vector * HALVES * stream_words, stream_words)
                    own = sums.as_pointer(F32) + (row * width + vector * code.lanes)
                    _add_scaled(tile, coding, records, factors + vector * code.lanes, own)
    code.finish()


def _multiply(tile: Tile, coding: Coding, records: Pointer, weights: Pointer, stream_words: Value) -> None:
    code, words = tile.code, coding.words // HALVES
    streams = [weights + stream_words * number for number in range(tile.vectors * HALVES)]

    def add(word: Value, half: int, index: int) -> None:
        inputs = records + (word * coding.slices + (half * words * coding.slices + index))
        tile.add(
            lambda row: inputs[row * record_words(coding)].bitcast(I32),
            lambda n: coding.unpack((streams[n * HALVES + half] + word * code.lanes).load(), index),
        )

    unroll = min(words, max(1, 4 // coding.slices))
    with code.loop(0, words, unroll) as first:
        # A few lines in each turn, so that memory is busy all the while. A burst would stall the multiplications.
        if tile.rows >= PREFETCH_FROM_ROWS:
            for line in range(0, unroll * code.lanes, CACHE_LINE // 4):
                for stream in streams:
                    (stream + first * code.lanes + (AHEAD_WORDS + line)).prefetch(level=1)
        for offset in range(unroll):
            for half in range(HALVES):
                for index in range(coding.slices):
                    add(first + offset, half, index)


def _add_scaled(tile: Tile, coding: Coding, records: Pointer, factors: Pointer, sums: Pointer) -> None:
    code, width = tile.code, VECTORS_PER_ITEM * tile.code.lanes
    for row, totals in enumerate(tile.sums):
        scale, total = (records[row * record_words(coding) + coding.operand_words + n] for n in range(2))
        for index, exact in enumerate(totals):
            place, own = sums + (row * width + index * code.lanes), factors + index * code.lanes
            dot = exact.value.sitofp(F32)
            result = code.fma(code.fma(dot, scale, total) if coding.offset else dot * scale, own.load(), place.load())
            place.store(code.pin(code.fma((own + width).load(), total, result) if coding.has_lows else result))
