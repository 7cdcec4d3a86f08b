"""The small operations: norm, and the fused head norm, rotation and cache write."""

from typing import Any, Generic, NamedTuple

import torch

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import F32, Pointer, Value
from kvferry.kernels.cpu.program import OperationCode, T, item_rows
from kvferry.kernels.cpu.store import Span
from kvferry.kernels.cpu.target import Target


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


def norm(module: Any, target: Target) -> None:
    code = OperationCode(module, target)
    given = code.read(NormArguments[Value])
    for row in item_rows(code):
        x, y = (address.as_pointer(F32) + row * given.width for address in (given.x, given.y))
        mean = code.variable(0.0)
        with code.when(given.centered.differs(0)):
            mean.value = numerics.total(x, given.width) / given.width.sitofp(F32)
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
    variance = numerics.total(x, width, about=mean) / width.sitofp(F32)
    return 1.0 / x.code.intrinsic("sqrt", variance + eps.as_float())


def rotate_and_cache(module: Any, target: Target, dim: int, dtype: torch.dtype) -> None:
    code = OperationCode(module, target)
    span = Span(code, dim, dtype)
    given = code.read(RotateArguments[Value])
    kv_heads, group = span.layer.kv_heads, span.layer.heads_per_kv
    heads = kv_heads * group
    key = code.stack(F32, dim)
    with code.loop(span.first_row, span.end_row) as row:
        position = span.positions[row]
        qkv = given.qkv.as_pointer(F32) + row * (heads + kv_heads * 2) * dim
        with code.loop(span.kv_head * group, (span.kv_head + 1) * group) as head:
            query = given.queries.as_pointer(F32) + (row * heads + head) * dim
            _prepare_head(given, qkv + head * dim, query, given.query_norm, position, dim)
        _prepare_head(given, qkv + (heads + span.kv_head) * dim, key, given.key_norm, position, dim)
        span.write(position, key, qkv + (heads + kv_heads + span.kv_head) * dim)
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
