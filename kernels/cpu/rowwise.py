"""The small operations: norm, copy, the elementwise product, and the fused head norm, rotation and cache write."""

from typing import Any, Generic, Literal, NamedTuple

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


class MultiplyArguments(NamedTuple, Generic[T]):
    x: T
    y: T
    width: T
    by: T
    accumulate: T


class CopyArguments(NamedTuple, Generic[T]):
    x: T
    y: T
    width: T
    y_width: T
    first: T  # of the columns of y


class RotateArguments(NamedTuple, Generic[T]):
    """The norms of the queries, the keys and the values follow."""

    qkv: T
    width: T
    queries: T
    rotary: T
    pairs: T  # of channels that turn
    shared_kv: T


class HeadNorm(NamedTuple, Generic[T]):
    weight: T
    eps: T


def norm(module: Any, target: Target) -> None:
    code = OperationCode(module, target)
    given = code.read(NormArguments[Value])
    for row in item_rows(code):
        x, y = (address.as_pointer(F32) + row * given.width for address in (given.x, given.y))
        mean = code.variable(0.0)
        with code.when(given.centered.differs(0)):
            mean.value = numerics.total(x, given.width) / given.width.sitofp(F32)
        factor = numerics.inverse_rms(x, given.width, mean.value, given.eps.as_float())
        for at, mask in code.vectors(given.width):
            weight = (given.weight.as_pointer(F32) + at).load(mask)
            result = code.variable(((x + at).load(mask) - mean.value) * factor * weight)
            with code.when(given.bias.differs(0)):
                result.value += (given.bias.as_pointer(F32) + at).load(mask)
            with code.when(given.accumulate.differs(0)):
                result.value += (y + at).load(mask)
            (y + at).store(result.value, mask)
    code.finish()


def copy_columns(module: Any, target: Target) -> None:
    code = OperationCode(module, target)
    given = code.read(CopyArguments[Value])
    for row in item_rows(code):
        x, y = given.x.as_pointer(F32) + row * given.width, given.y.as_pointer(F32) + row * given.y_width + given.first
        for at, mask in code.vectors(given.width):
            (y + at).store((x + at).load(mask), mask)
    code.finish()


def multiply(module: Any, target: Target, by: Literal["number", "column", "rows"], sigmoid: bool) -> None:
    code = OperationCode(module, target)
    given = code.read(MultiplyArguments[Value])
    for row in item_rows(code):
        x, y = (address.as_pointer(F32) + row * given.width for address in (given.x, given.y))
        for at, mask in code.vectors(given.width):
            if by == "rows":
                factor = (given.by.as_pointer(F32) + (row * given.width + at)).load(mask)
            else:
                factor = given.by.as_pointer(F32)[row] if by == "column" else given.by.as_float()
            result = code.variable((x + at).load(mask) * (numerics.sigmoid(factor) if sigmoid else factor))
            with code.when(given.accumulate.differs(0)):
                result.value += (y + at).load(mask)
            (y + at).store(result.value, mask)
    code.finish()


def rotate_and_cache(module: Any, target: Target, dim: int, dtype: torch.dtype) -> None:
    code = OperationCode(module, target)
    span = Span(code, dim, dtype)
    given = code.read(RotateArguments[Value])
    query_norm, key_norm, value_norm = (code.read(HeadNorm[Value]) for _ in range(3))
    kv_heads, group = span.layer.kv_heads, span.layer.heads_per_kv
    heads = kv_heads * group
    key, value = (code.stack(F32, dim) for _ in range(2))
    with code.loop(span.first_row, span.end_row) as row:
        position = span.positions[row]
        qkv = given.qkv.as_pointer(F32) + row * given.width
        with code.loop(span.kv_head * group, (span.kv_head + 1) * group) as head:
            query = given.queries.as_pointer(F32) + (row * heads + head) * dim
            _norm_head(qkv + head * dim, query, query_norm, dim)
            _rotate(query, given, position)
        with code.when(given.shared_kv.equals(0)):
            _norm_head(qkv + (heads + span.kv_head) * dim, key, key_norm, dim)
            _rotate(key, given, position)
            _norm_head(qkv + (heads + kv_heads + span.kv_head) * dim, value, value_norm, dim)
            span.write(position, key, value)
    code.finish()


def _norm_head(x: Pointer, y: Pointer, norm: HeadNorm[Value], dim: int) -> None:
    """Without a weight, it only copies."""
    code = x.code
    for at, mask in code.vectors(dim):
        (y + at).store((x + at).load(mask), mask)
    with code.when(norm.weight.differs(0)):
        factor = numerics.inverse_rms(y, code.value(dim), code.value(0.0), norm.eps.as_float())
        for at, mask in code.vectors(dim):
            (y + at).store((y + at).load(mask) * factor * (norm.weight.as_pointer(F32) + at).load(mask), mask)


def _rotate(head: Pointer, given: RotateArguments[Value], position: Value) -> None:
    pairs = given.pairs
    angles = given.rotary.as_pointer(F32) + position * pairs * 2
    for at, mask in head.code.vectors(pairs):
        cos, sin, low, high = ((start + at).load(mask) for start in (angles, angles + pairs, head, head + pairs))
        (head + at).store(low * cos - high * sin, mask)
        (head + pairs + at).store(high * cos + low * sin, mask)
