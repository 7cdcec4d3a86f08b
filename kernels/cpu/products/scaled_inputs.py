"""Prepares the inputs of the scaled product: rounded in groups with a scale each, unless it works in floats."""

from functools import reduce
from itertools import product
from typing import Any, Generic, NamedTuple

import torch

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import F32, I8, I16, I32, I64, Pointer, Value
from kvferry.kernels.cpu.products.coding import Bfloat16Coding, Coding
from kvferry.kernels.cpu.products.product import Block
from kvferry.kernels.cpu.products.scaled_matrix import EXPONENT, LONGEST_WIDE_GROUP
from kvferry.kernels.cpu.program import OperationCode, T, item_rows
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.quantization import SMALLEST_SCALE


class RoundArguments(NamedTuple, Generic[T]):
    x: T
    y: T  # [group, row, record]
    inputs: T
    groups: T
    order: T


class ScatterArguments(NamedTuple, Generic[T]):
    places: T  # int32 [row, top_k]


class RoutedArguments(NamedTuple, Generic[T]):
    blocks: T
    pairs: T  # the address of the number of rows


def round_inputs(module: Any, target: Target, coding: Coding, top_k: int = 0) -> None:
    """With `top_k`, each row goes to that many places."""
    code = OperationCode(module, target)
    given, places = code.read(RoundArguments[Value]), code.read(ScatterArguments[Value]).places.as_pointer(I32)
    for row in item_rows(code):
        own = [places[row * top_k + choice] for choice in range(top_k)] or [row]
        _round_row(given, coding, row, own, code.count * len(own))
    code.finish()


def round_pairs(module: Any, target: Target, coding: Coding) -> None:
    """An item is one expert's block of rows, and `order` is a table of each expert's."""
    code = OperationCode(module, target)
    given, routed = code.read(RoundArguments[Value]), code.read(RoutedArguments[Value])
    block = Block.at(routed.blocks, code.item)
    given = given._replace(order=given.order.as_pointer(I64)[block.matrix])
    with code.loop(block.first, block.end) as row:
        _round_row(given, coding, row, [row], routed.pairs.as_pointer(I64)[0])
    code.finish()


def _round_row(given: RoundArguments[Value], coding: Coding, row: Value, places: list[Value], rows: Value) -> None:
    code, x = row.code, given.x.as_pointer(F32) + row * given.inputs
    starts, copied = range(0, coding.group, code.lanes), code.stack(F32, coding.group)

    def round_group(source: Pointer, group: Value) -> None:
        records = [given.y.as_pointer(F32) + (group * rows + place) * coding.record_words for place in places]
        write = _write_parts if isinstance(coding, Bfloat16Coding) else _write_records
        write([(source + at).load() for at in starts], coding, records)

    if coding.ordered:
        with code.loop(0, given.groups) as group:
            order = given.order.as_pointer(I32) + group * coding.group
            for index in range(coding.group):
                copied[index] = x[order[index]]
            round_group(copied, group)
        return
    whole = given.inputs // coding.group
    with code.loop(0, whole) as group:
        round_group(x + group * coding.group, group)
    with code.when(whole < given.groups):
        for at in starts:
            column = whole * coding.group + at
            (copied + at).store((x + column).load(code.lane_numbers(column) < given.inputs.trunc(I32)))
        round_group(copied, whole)


def _write_parts(values: list[Value], coding: Coding, records: list[Pointer]) -> None:
    for index, value in enumerate(values):
        nearest = numerics.narrow(value, torch.bfloat16)
        rest = numerics.narrow(value - numerics.widen(nearest, torch.bfloat16), torch.bfloat16)
        for record, (part, operands) in product(records, enumerate((nearest, rest))):
            (record.of(I16) + (part * coding.group + index * value.code.lanes)).store(operands)


def _write_records(values: list[Value], coding: Coding, records: list[Pointer]) -> None:
    code, scale, operands = values[0].code, values[0].code.value(1.0), values
    if not coding.in_floats:
        scale = _scale_for(values, coding)
        raised = [code.fma(each, 1.0 / scale, numerics.ROUNDER) for each in values]
        operands = [each.bitcast(I32).trunc(I8 if coding.operand_bits == 8 else I16) for each in raised]
        values = [each - numerics.ROUNDER for each in raised]
    total = reduce(Value.__add__, values).fold(Value.__add__)
    for record in records:
        for index, each in enumerate(operands):
            (record.of(each.element) + index * code.lanes).store(each)
        record[coding.operand_words] = scale
        if coding.offset or coding.has_lows:
            record[coding.operand_words + 1] = total * scale * float(-coding.offset or 1)


def _scale_for(values: list[Value], coding: Coding) -> Value:
    """Not finite if any value isn't, so that such a fault shows in the result."""
    code = values[0].code
    sizes = reduce(code.max, (each.bitcast(I32) & 0x7FFFFFFF for each in values))  # as integers, NaN is largest
    least = sizes.fold(code.max).bitcast(F32) * (1 / coding.largest_input)
    least = code.max(code.value(SMALLEST_SCALE), least)
    if coding.bits < 16:
        return least
    squares = reduce(lambda total, each: code.fma(each, each, total), values[1:], values[0] * values[0])
    by_length = code.intrinsic("sqrt", squares.fold(Value.__add__)) * (1 / LONGEST_WIDE_GROUP)
    # A power of two, so that the larger values keep all their bits if they have few.
    return ((code.max(by_length, least) * 2.0).bitcast(I32) & EXPONENT).bitcast(F32)
