"""Paged attention, read in place. The query heads of a group share each read of their KV head.

A query's sums run in order of position, and what it may not see adds exactly zero. So its result is the same bits
whichever queries share its tile: in prefill or decode, chunked or whole.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import torch

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import CACHE_LINE, F32, I8, I32, Pointer, Value
from kvferry.kernels.cpu.program import OperationCode, T, read_record
from kvferry.kernels.cpu.store import Span
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.cpu.tiles import TILE_ROWS, Tile, row_tiles
from kvferry.kernels.operands import UNIT

SCORES_PER_UNIT = TILE_ROWS * UNIT
NO_WINDOW = 1 << 30
UNITS_AHEAD = 2
MOST_UNITS = 4  # scored at once


class AttentionArguments(NamedTuple, Generic[T]):
    queries: T
    result: T
    scale: T
    window: T
    soft_cap: T


def scratch_floats(context: int) -> int:
    return (context // UNIT + MOST_UNITS) * SCORES_PER_UNIT


def attention(module: Any, target: Target, dim: int, dtype: torch.dtype) -> None:
    code = OperationCode(module, target)
    _Attention(code, dim, dtype).generate()
    code.finish()


class _Attention:
    """A query is one head of one row. They are numbered row by row, within the KV head's group."""

    def __init__(self, code: OperationCode, dim: int, dtype: torch.dtype) -> None:
        self.code, self.dim, self.dtype = code, dim, dtype
        self.span = Span(code, dim, dtype)
        fields = AttentionArguments._fields
        self.given: AttentionArguments[Value] = read_record(self.span.more_arguments, fields, AttentionArguments)
        self.padded = -(-dim // code.lanes) * code.lanes
        self.queries = code.stack(F32, TILE_ROWS * self.padded)
        self.sums = code.stack(F32, TILE_ROWS * self.padded)
        self.totals = code.stack(F32, TILE_ROWS)

    def generate(self) -> None:
        code, span, group = self.code, self.span, self.span.layer.heads_per_kv
        for first, count in row_tiles(code, span.first_row * group, span.end_row * group):
            self.oldest = self._oldest_seen(first)
            self.newest = self._position(first + count - 1)
            self.first_unit, self.end_unit = self.oldest // UNIT, self.newest // UNIT + 1
            with code.loop(0, count) as row:
                query = self.given.queries.as_pointer(F32) + self._place(first + row)
                for at, mask in code.vectors(self.dim):
                    scaled = (query + at).load(mask) * self.given.scale.as_float()
                    (self.queries + (row * self.padded + at)).store(scaled)
                    (self.sums + (row * self.padded + at)).store(code.spread(0.0))
            for rows in code.cases(count, range(1, TILE_ROWS + 1)):
                self._score(rows)
            with code.loop(0, count) as row:
                self.totals[row] = self._soften(row, first + row)
            for rows in code.cases(count, range(1, TILE_ROWS + 1)):
                self._gather(rows)
            with code.loop(0, count) as row:
                result = self.given.result.as_pointer(F32) + self._place(first + row)
                for at, mask in code.vectors(self.dim):
                    (result + at).store((self.sums + (row * self.padded + at)).load() / self.totals[row], mask)

    def _position(self, query: Value) -> Value:
        return self.span.positions[query // self.span.layer.heads_per_kv]

    def _oldest_seen(self, query: Value) -> Value:
        return self.code.max(self._position(query) - self.given.window + 1, 0)

    def _place(self, query: Value) -> Value:
        group = self.span.layer.heads_per_kv
        return ((query // group * self.span.layer.kv_heads + self.span.kv_head) * group + query % group) * self.dim

    def _scores(self, unit: Value) -> Pointer:
        """[query, token] for one unit."""
        return self.code.scratch + (unit - self.first_unit) * SCORES_PER_UNIT

    def _offset(self, unit: Value) -> Value:
        """Past the end, the last unit stands in."""
        return self.span.offset(self.code.min(unit, self.end_unit - 1))

    def _score(self, rows: int) -> None:
        """Wide vectors take several units at once, for enough independent sums."""
        code, per_unit = self.code, UNIT // self.code.lanes
        unroll = 4 if self.dim % 4 == 0 else 1
        units = max(n for n in (1, MOST_UNITS) if n == 1 or Tile.fits(code.target, rows, n * per_unit))
        with code.loop(self.first_unit, self.end_unit, units) as unit:
            keys = [self.span.keys + self._offset(unit + number) for number in range(units)]
            upcoming = [self.span.keys + self._offset(unit + (max(units, UNITS_AHEAD) + n)) for n in range(units)]
            vectors = [each + offset for each in keys for offset in range(0, UNIT, code.lanes)]
            tile = Tile(code, rows, len(vectors))
            with code.loop(0, self.dim, unroll) as start:
                for each in upcoming:
                    self._prefetch(each + start * UNIT, unroll * UNIT)
                for at in (start + offset for offset in range(unroll)):
                    self._add(tile, self.queries + at, self.padded, [each + at * UNIT for each in vectors])
            for row, sums in enumerate(tile.sums):
                for index, total in enumerate(sums):
                    place = row * UNIT + index % per_unit * code.lanes
                    (self._scores(unit + index // per_unit) + place).store(total.value)

    def _soften(self, row: Value, query: Value) -> Value:
        """Turn one query's scores into weights, and return their sum."""
        code = self.code
        oldest, newest = self._oldest_seen(query), self._position(query)

        def each_vector(first: Value, end: Value, change: Callable[[Value, Value], Value | None]) -> None:
            with code.loop(first, end) as unit:
                for offset in range(0, UNIT, code.lanes):
                    scores = self._scores(unit) + (row * UNIT + offset)
                    changed = change(scores.load(), unit * UNIT + offset)
                    if changed is not None:
                        scores.store(changed)

        def hide(scores: Value, position: Value) -> Value:
            positions = code.lane_numbers(position)
            seen = (positions >= oldest.cast("trunc", I32)) & (positions <= newest.cast("trunc", I32))
            return code.select(seen, scores, float("-inf"))

        def track_peak(scores: Value, _: Value) -> None:
            peaks.value = code.max(scores, peaks.value)

        def weigh(scores: Value, _: Value) -> Value:
            weights = numerics.softmax_weight(scores - peak)
            sums.value += weights
            return weights

        with code.when(self.given.soft_cap.differs(0)):
            cap = self.given.soft_cap.as_float()
            each_vector(self.first_unit, self.end_unit, lambda scores, _: numerics.soft_cap(scores, cap))
        each_vector(self.first_unit, oldest // UNIT + 1, hide)
        each_vector(newest // UNIT, self.end_unit, hide)
        peaks, sums = code.variable(code.spread(float("-inf"))), code.variable(code.spread(0.0))
        each_vector(self.first_unit, self.end_unit, track_peak)
        peak = peaks.value.fold(code.max)
        each_vector(self.first_unit, self.end_unit, weigh)
        return sums.value.fold(Value.__add__)

    def _gather(self, rows: int) -> None:
        """Add up the weighted values."""
        code, span = self.code, self.span
        count = self.padded // code.lanes
        width = max(n for n in range(1, count + 1) if count % n == 0 and Tile.fits(code.target, rows, n))
        with code.loop(self.first_unit, self.end_unit) as unit:
            values, next_values = span.values + span.offset(unit), span.values + self._offset(unit + UNITS_AHEAD)
            # Slots outside the tile's range may hold anything, and zero times infinity isn't zero.
            start, end = code.max(self.oldest - unit * UNIT, 0), code.min(self.newest + 1 - unit * UNIT, UNIT)
            with code.loop(0, self.padded, width * code.lanes) as column:
                tile = Tile(code, rows, width)
                tile.load(self.sums + column, self.padded)
                with code.loop(start, end) as token:
                    self._prefetch(next_values + (column * UNIT + token * (width * code.lanes)), width * code.lanes)
                    vectors = [values + (token * self.dim + column + n * code.lanes) for n in range(width)]
                    self._add(tile, self._scores(unit) + token, UNIT, vectors)
                tile.store(self.sums + column, self.padded)

    def _add(self, tile: Tile, scalars: Pointer, row_stride: int, vectors: list[Pointer]) -> None:
        tile.add(lambda row: scalars[row * row_stride], lambda n: numerics.widen(vectors[n].load(), self.dtype))

    def _prefetch(self, start: Pointer, elements: int) -> None:
        for offset in range(0, elements * self.dtype.itemsize, CACHE_LINE):
            (start.of(I8) + offset).prefetch()
