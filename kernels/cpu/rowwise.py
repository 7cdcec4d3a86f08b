"""The small operations: embedding, norm, and the fused head norm, rotation and cache write."""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

import torch

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import F32, I16, I32, Pointer, Value
from kvferry.kernels.cpu.matrix import panel_start
from kvferry.kernels.cpu.program import OperationCode, T, read_record
from kvferry.kernels.cpu.store import Span
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.operands import UNIT

ROWS_PER_ITEM = 4


class EmbedArguments(NamedTuple, Generic[T]):
    table: T
    y: T
    panels: T
    entries: T
    width: T
    by_position: T
    offset: T
    scale: T
    accumulate: T


class NormArguments(NamedTuple, Generic[T]):
    x: T
    y: T
    width: T
    weight: T
    bias: T
    eps: T
    centered: T
    accumulate: T


class RotateArguments(NamedTuple, Generic[T]):
    qkv: T
    queries: T
    rotary: T
    query_norm: T
    key_norm: T
    eps: T


def item_rows(code: OperationCode) -> Iterator[Value]:
    first = code.item * ROWS_PER_ITEM
    with code.loop(first, code.min(first + ROWS_PER_ITEM, code.step.rows)) as row:
        yield row


def embed(module: Any, target: Target, dtype: torch.dtype) -> None:
    """Reads a packed matrix, so that a tied head needs no second copy of it."""
    code = OperationCode(module, target)
    given: EmbedArguments[Value] = read_record(code.record, EmbedArguments._fields, EmbedArguments)
    ids = code.select(given.by_position.differs(0), code.step.positions, code.step.token_ids).as_pointer(I32)
    panel = 2 * code.lanes
    for row in item_rows(code):
        wanted = ids[row] + given.offset
        inside = (wanted >= 0) & (wanted < given.entries)
        entry = code.select(inside, wanted, 0)
        place = entry % code.lanes * 2 + entry % panel // code.lanes if dtype == torch.bfloat16 else entry % panel
        source = given.table.as_pointer(numerics.stored_as(dtype)) + (
            panel_start(entry // panel, given.panels, given.width) + place
        )
        y = given.y.as_pointer(F32) + row * given.width
        with code.loop(0, given.width) as column:
            stored = source[column * panel]
            value = numerics.widen(stored if dtype == torch.float32 else stored.cast("trunc", I16), dtype)
            value = code.select(inside, value * given.scale.as_float(), 0.0)
            y[column] = code.select(given.accumulate.differs(0), y[column] + value, value)
    code.finish()


def norm(module: Any, target: Target) -> None:
    code = OperationCode(module, target)
    given: NormArguments[Value] = read_record(code.record, NormArguments._fields, NormArguments)
    for row in item_rows(code):
        x, y = (address.as_pointer(F32) + row * given.width for address in (given.x, given.y))
        mean = code.variable(0.0)
        with code.when(given.centered.differs(0)):
            mean.value = numerics.total(x, given.width) / given.width.cast("sitofp", F32)
        factor = _inverse_rms(x, given.width, mean.value, given.eps)
        for at, mask in code.vectors(given.width):
            weight = (given.weight.as_pointer(F32) + at).load(mask)
            result = code.variable(((x + at).load(mask) - mean.value) * factor * weight)
            with code.when(given.bias.differs(0)):
                result.value += (given.bias.as_pointer(F32) + at).load(mask)
            with code.when(given.accumulate.differs(0)):
                result.value += (y + at).load(mask)
            (y + at).store(result.value, mask)
    code.finish()


def _inverse_rms(x: Pointer, width: Value, mean: Value, eps: Value) -> Value:
    variance = numerics.total(x, width, about=mean) / width.cast("sitofp", F32)
    return 1.0 / x.code.intrinsic("sqrt", variance + eps.as_float())


def rotate_and_cache(module: Any, target: Target, dim: int, dtype: torch.dtype) -> None:
    code = OperationCode(module, target)
    span = Span(code, dim, dtype)
    given: RotateArguments[Value] = read_record(span.more_arguments, RotateArguments._fields, RotateArguments)
    kv_heads, group = span.layer.kv_heads, span.layer.heads_per_kv
    heads = kv_heads * group
    key, narrowed = code.stack(F32, dim), code.stack(numerics.stored_as(dtype), dim + code.lanes)
    with code.loop(span.first_row, span.end_row) as row:
        position = span.positions[row]
        qkv = given.qkv.as_pointer(F32) + row * (heads + kv_heads * 2) * dim
        with code.loop(span.kv_head * group, (span.kv_head + 1) * group) as head:
            query = given.queries.as_pointer(F32) + (row * heads + head) * dim
            _prepare_head(given, qkv + head * dim, query, given.query_norm, position, dim)
        _prepare_head(given, qkv + (heads + span.kv_head) * dim, key, given.key_norm, position, dim)

        unit, token = span.offset(position // UNIT), position % UNIT
        value = qkv + (heads + kv_heads + span.kv_head) * dim
        for at, mask in code.vectors(dim):
            (span.values + (unit + token * dim + at)).store(numerics.narrow((value + at).load(mask), dtype), mask)
            (narrowed + at).store(numerics.narrow((key + at).load(mask), dtype))
        with code.loop(0, dim) as at:
            element = narrowed[at]
            span.keys[unit + at * UNIT + token] = element if dtype == torch.float32 else element.cast("trunc", I16)
    code.finish()


def _prepare_head(
    given: RotateArguments[Value], x: Pointer, y: Pointer, weight: Value, position: Value, dim: int
) -> None:
    code, half = x.code, dim // 2
    for at, mask in code.vectors(dim):
        (y + at).store((x + at).load(mask), mask)
    with code.when(weight.differs(0)):
        factor = _inverse_rms(y, code.value(dim), code.value(0.0), given.eps)
        for at, mask in code.vectors(dim):
            (y + at).store((y + at).load(mask) * factor * (weight.as_pointer(F32) + at).load(mask), mask)
    with code.when(given.rotary.differs(0)):
        angles = given.rotary.as_pointer(F32) + position * dim
        for at, mask in code.vectors(half):
            cos, sin, low, high = ((start + at).load(mask) for start in (angles, angles + half, y, y + half))
            (y + at).store(low * cos - high * sin, mask)
            (y + half + at).store(high * cos + low * sin, mask)
