"""Looks rows up in a packed matrix, so that a tied head needs no second copy of it."""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

import torch

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import F32, I8, I16, I32, Pointer, Value
from kvferry.kernels.cpu.products.coding import Bfloat16Coding, Coding
from kvferry.kernels.cpu.products.matrix import VECTORS_PER_ITEM, panel_start
from kvferry.kernels.cpu.products.scaled_matrix import HALVES
from kvferry.kernels.cpu.products.scaled_product import WeightArguments
from kvferry.kernels.cpu.program import OperationCode, T, item_rows
from kvferry.kernels.cpu.target import Target

Weights = Iterator[tuple[Value, Value]]  # a loop over an entry's (column, weight)


class EmbedArguments(NamedTuple, Generic[T]):
    table: T
    y: T
    items: T
    entries: T
    width: T
    by_position: T
    offset: T
    scale: T
    accumulate: T


def embed(module: Any, target: Target, form: torch.dtype | Coding) -> None:
    code = OperationCode(module, target)
    given, more = code.read(EmbedArguments[Value]), code.read(WeightArguments[Value])
    ids = code.select(given.by_position.differs(0), code.step.positions, code.step.token_ids).as_pointer(I32)
    for row in item_rows(code):
        wanted = ids[row] + given.offset
        inside = (wanted >= 0) & (wanted < given.entries)
        entry = code.select(inside, wanted, 0)
        y = given.y.as_pointer(F32) + row * given.width
        weights = _scaled(given, more, entry, form) if isinstance(form, Coding) else _floats(given, entry, form)
        for column, weight in weights:
            value = code.select(inside, weight * given.scale.as_float(), 0.0)
            y[column] = code.select(given.accumulate.differs(0), y[column] + value, value)
    code.finish()


def _floats(given: EmbedArguments[Value], entry: Value, dtype: torch.dtype) -> Weights:
    lanes = entry.code.lanes
    panel = 2 * lanes
    place = entry % lanes * 2 + entry % panel // lanes if dtype == torch.bfloat16 else entry % panel
    source = given.table.as_pointer(numerics.stored_as(dtype)) + (
        panel_start(entry // panel, given.items, given.width) + place
    )
    with entry.code.loop(0, given.width) as column:
        stored = source[column * panel]
        yield column, numerics.widen(stored if dtype == torch.float32 else stored.trunc(I16), dtype)


def _scaled(given: EmbedArguments[Value], more: WeightArguments[Value], entry: Value, coding: Coding) -> Weights:
    """It unpacks whole vectors as the product does, and takes the entry's lane."""
    code, width, words = entry.code, VECTORS_PER_ITEM * entry.code.lanes, coding.words // HALVES
    item, output, per_lane = entry // width, entry % width, 32 // coding.operand_bits
    factors, operands = code.stack(F32, 2 * width), code.stack(I32, coding.operand_words * code.lanes)
    with code.loop(0, more.groups) as group:
        coding.read_factors(more.factors.as_pointer(I8) + item * more.factor_bytes, group, factors)
        with code.loop(0, coding.words) as word:
            stream = output // code.lanes * HALVES + word // words
            place = stream * more.stream_words + ((item * more.groups + group) * words + word % words) * code.lanes
            slices = coding.unpack((given.table.as_pointer(I32) + place).load())
            for index in range(coding.slices):
                (operands + (word * coding.slices + index) * code.lanes).store(slices(index))
        first = group * coding.group
        with code.loop(0, code.min(given.width - first, coding.group)) as column:
            lane = operands + (column // per_lane * code.lanes + entry % code.lanes)
            if isinstance(coding, Bfloat16Coding):
                yield first + column, numerics.widen(lane.of(I16)[column % per_lane].trunc(I16), torch.bfloat16)
            else:
                weight = _level(lane, column % per_lane, coding) * factors[output]
                yield first + column, weight + factors[width + output] if coding.has_lows else weight


def _level(lane: Pointer, place: Value, coding: Coding) -> Value:
    if coding.in_floats:
        return lane.of(F32)[0]
    raised = (lane[0] ^ coding.offset * 0x01010101) << 64 - (place + 1) * coding.operand_bits
    return raised.shift_signed(64 - coding.operand_bits).sitofp(F32)
