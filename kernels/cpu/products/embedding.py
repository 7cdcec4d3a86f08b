"""Looks rows up in a packed matrix, so that a tied head needs no second copy of it."""

from typing import Any, Generic, NamedTuple

import torch

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import F32, I16, I32, Value
from kvferry.kernels.cpu.products.coding import Coding
from kvferry.kernels.cpu.products.matrix import VECTORS_PER_ITEM, panel_start
from kvferry.kernels.cpu.products.scaled_matrix import HALVES
from kvferry.kernels.cpu.products.scaled_product import WeightArguments
from kvferry.kernels.cpu.program import OperationCode, T, item_rows
from kvferry.kernels.cpu.store import Reader
from kvferry.kernels.cpu.target import Target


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
    given = code.read(EmbedArguments[Value])
    ids = code.select(given.by_position.differs(0), code.step.positions, code.step.token_ids).as_pointer(I32)
    for row in item_rows(code):
        wanted = ids[row] + given.offset
        inside = (wanted >= 0) & (wanted < given.entries)
        entry = code.select(inside, wanted, 0)
        weight = _integers(code, given, entry, form) if isinstance(form, Coding) else _floats(given, entry, form)
        y = given.y.as_pointer(F32) + row * given.width
        with code.loop(0, given.width) as column:
            value = code.select(inside, weight(column) * given.scale.as_float(), 0.0)
            y[column] = code.select(given.accumulate.differs(0), y[column] + value, value)
    code.finish()


def _floats(given: EmbedArguments[Value], entry: Value, dtype: torch.dtype) -> Reader:
    lanes = entry.code.lanes
    panel = 2 * lanes
    place = entry % lanes * 2 + entry % panel // lanes if dtype == torch.bfloat16 else entry % panel
    source = given.table.as_pointer(numerics.stored_as(dtype)) + (
        panel_start(entry // panel, given.items, given.width) + place
    )

    def weight(column: Value) -> Value:
        stored = source[column * panel]
        return numerics.widen(stored if dtype == torch.float32 else stored.trunc(I16), dtype)

    return weight


def _integers(code: OperationCode, given: EmbedArguments[Value], entry: Value, coding: Coding) -> Reader:
    more = code.read(WeightArguments[Value])
    width, words, per_word = VECTORS_PER_ITEM * code.lanes, coding.words // HALVES, 32 // coding.bits
    operands = 32 // coding.operand_bits

    def weight(column: Value) -> Value:
        group, word = entry // width * more.groups + column // coding.group, column % coding.group // per_word
        stream = entry % width // code.lanes * HALVES + word // words
        place = stream * more.stream_words + (group * words + word % words) * code.lanes + entry % code.lanes
        lowest_bit = column % operands * coding.operand_bits + column % per_word // operands * coding.bits
        raised = given.table.as_pointer(I32)[place] << 64 - coding.bits - lowest_bit
        unsigned = coding.offset or coding.has_lows
        level = (raised >> 64 - coding.bits) - coding.offset if unsigned else raised.shift_signed(64 - coding.bits)
        factors = more.factors.as_pointer(I16) + (group * ((1 + coding.has_lows) * width) + entry % width)

        def factor(number: int) -> Value:
            return numerics.widen(factors[number * width].trunc(I16), torch.bfloat16)

        value = level.sitofp(F32) * factor(0)
        return value + factor(1) if coding.has_lows else value

    return weight
