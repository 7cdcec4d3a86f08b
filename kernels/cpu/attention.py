"""Paged attention. The query heads of a group share each read of their KV head.

A few queries read the pages in place. For many, a piece of the context is widened once, into the first-level cache.

The softmax goes stretch by stretch. Stretches begin at fixed positions, sums run in order of position, and what a
query may not see adds exactly zero. So its result is the same bits whichever queries share its band: in prefill or
decode, chunked or whole.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any, Generic, NamedTuple

import torch

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import CACHE_LINE, F32, I8, I32, Pointer, Value
from kvferry.kernels.cpu.program import OperationCode, T
from kvferry.kernels.cpu.store import Reader, Span
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.cpu.tiles import TILE_ROWS, Tile, row_tiles
from kvferry.kernels.operands import UNIT

PIECE = 4 * UNIT  # tokens that are widened at once
STRETCH = 2 * PIECE  # tokens whose scores are held at once
BAND = 16 * TILE_ROWS  # queries that go through the context together
LONE_TILES, SHARING_TILES = range(1, TILE_ROWS + 1), range(TILE_ROWS // 2, TILE_ROWS + 1)  # their heights
NO_WINDOW = 1 << 30
NO_PEAK = -1e30  # finite, so that a stretch in which a query sees nothing changes nothing


class AttentionArguments(NamedTuple, Generic[T]):
    queries: T
    result: T
    scale: T
    window: T
    soft_cap: T
    sinks: T


def attention(module: Any, target: Target, dim: int, dtype: torch.dtype) -> None:
    code = OperationCode(module, target)
    _Attention(code, dim, dtype).generate()
    code.finish()


class _Part(NamedTuple):
    """A tile's share of a piece."""

    tile: Tile
    query: Value  # its first
    column: Value  # its first token of the scores, or its first element of the sums
    first: Value  # of the piece's tokens, those from `first` to `end` are seen by some of its queries
    end: Value


class _Attention:
    """A query is one head of one row. They are numbered row by row, within the KV head's group."""

    def __init__(self, code: OperationCode, dim: int, dtype: torch.dtype) -> None:
        self.code, self.dim = code, dim
        self.span = Span(code, dim, dtype)
        self.given = code.read(AttentionArguments[Value])
        self.padded = -(-dim // code.lanes) * code.lanes
        self.piece = code.stack(F32, PIECE * self.padded)  # keys as [dim, token], or values as [token, dim]
        # For each query of the band.
        self.positions, self.peaks = code.stack(I32, BAND), code.stack(F32, BAND)
        self.queries, self.sums = code.stack(F32, BAND * self.padded), code.stack(F32, BAND * self.padded)
        self.scores, self.totals = code.stack(F32, BAND * STRETCH), code.stack(F32, BAND * code.lanes)

    def generate(self) -> None:
        code, span, group = self.code, self.span, self.span.layer.heads_per_kv
        for first, count in row_tiles(code, span.first_row * group, span.end_row * group, BAND):
            with code.abandonable():
                self._attend(first, count)
            with code.loop(0, count) as query:
                total = (self.totals + query * code.lanes).load().fold(Value.__add__)
                result = self.given.result.as_pointer(F32) + self._place(first + query)
                for at, mask in code.vectors(self.dim):
                    (result + at).store((self.sums + (query * self.padded + at)).load() * (1.0 / total), mask)

    def _attend(self, first: Value, count: Value) -> None:
        """One band's sums and totals."""
        code = self.code
        with code.loop(0, count) as query:
            self._begin(query, first + query)
        self.oldest, self.newest = self._oldest_seen(0), self.positions[count - 1]
        with code.loop(self.oldest - self.oldest % STRETCH, self.newest + 1, STRETCH) as self.stretch:
            for start in self._pieces():
                with code.when(count <= TILE_ROWS):
                    self._score_in_place(start, count)
                with code.when(count > TILE_ROWS):
                    self._score_widened(start, count)
            with code.loop(0, count) as query:
                self._soften(query)
            for start in self._pieces():
                with code.when(count <= TILE_ROWS):
                    self._gather_in_place(start, count)
                with code.when(count > TILE_ROWS):
                    self._gather_widened(start, count)

    def _begin(self, query: Value, number: Value) -> None:
        code, source = self.code, self.given.queries.as_pointer(F32) + self._place(number)
        self.positions[query] = self.span.positions[number // self.span.layer.heads_per_kv].trunc(I32)
        self.peaks[query] = NO_PEAK
        (self.totals + query * code.lanes).store(code.spread(0.0))
        with code.when(self.given.sinks.differs(0)):  # a sink is a first score, with no value
            group = self.span.layer.heads_per_kv
            sink = self.given.sinks.as_pointer(F32)[self.span.kv_head * group + number % group]
            self.peaks[query], self.totals[query * code.lanes] = code.max(sink, NO_PEAK), 1.0
        for at, mask in code.vectors(self.dim):
            (self.queries + (query * self.padded + at)).store((source + at).load(mask) * self.given.scale.as_float())
            (self.sums + (query * self.padded + at)).store(code.spread(0.0))

    def _oldest_seen(self, query: Value | int) -> Value:
        return self.code.max(self.positions[query] - self.given.window + 1, 0)

    def _place(self, number: Value) -> Value:
        group = self.span.layer.heads_per_kv
        return ((number // group * self.span.layer.kv_heads + self.span.kv_head) * group + number % group) * self.dim

    def _pieces(self) -> Iterator[Value]:
        """Loop over the first token of each piece of the stretch that the band sees."""
        code = self.code
        first = code.max(self.stretch, self.oldest - self.oldest % PIECE)
        with code.loop(first, code.min(self.stretch + STRETCH, self.newest + 1), PIECE) as start:
            yield start

    def _unit(self, half: Pointer, token: Value) -> Pointer:
        """The nearest stands in for one that the band doesn't see, which may have no block."""
        return half + self.span.offset(self.code.max(self.code.min(token, self.newest), self.oldest) // UNIT)

    def _parts(self, start: Value, count: Value, heights: range, columns: int) -> Iterator[_Part]:
        """Loop over the tiles whose queries see some of a piece."""
        code, vectors = self.code, columns // self.code.lanes
        for query, height in row_tiles(code, code.value(0), count):
            first = code.max(self._oldest_seen(query) - start, 0)
            end = code.min(self.positions[query + height - 1] + 1 - start, PIECE)
            with code.when(first < end):
                for rows in code.cases(height, heights):
                    width = max(n for n in range(1, 9) if vectors % n == 0 and Tile.fits(code.target, rows, n))
                    with code.loop(0, columns, width * code.lanes) as column:
                        yield _Part(Tile(code, rows, width), query, column, first, end)

    def _score_in_place(self, start: Value, count: Value) -> None:
        code, span = self.code, self.span
        for part in self._parts(start, count, LONE_TILES, PIECE):
            tokens = [start + part.column + number * code.lanes for number in range(part.tile.vectors)]
            keys = [span.key_reader(self._unit(span.keys, token), token % UNIT) for token in tokens]
            upcoming = [self._unit(span.values, token) for token in tokens[:: UNIT // code.lanes]]
            self._score(start, part, keys, upcoming)

    def _score_widened(self, start: Value, count: Value) -> None:
        code, span, places = self.code, self.span, range(0, PIECE, self.code.lanes)
        keys = [span.key_reader(self._unit(span.keys, start + token), token % UNIT) for token in places]
        with code.loop(0, self.dim) as at:
            for token, read in zip(places, keys, strict=True):
                (self.piece + (at * PIECE + token)).store(read(at))
        for part in self._parts(start, count, SHARING_TILES, PIECE):
            columns = (self.piece + (part.column + number * code.lanes) for number in range(part.tile.vectors))
            self._score(start, part, [partial(_load, each, PIECE) for each in columns], [])

    def _score(self, start: Value, part: _Part, keys: list[Reader], upcoming: list[Pointer]) -> None:
        unroll = math.gcd(self.dim, 4)
        with self.code.loop(0, self.dim, unroll) as first:
            for unit in upcoming:
                self._prefetch(unit + first * UNIT, unroll * UNIT)
            for at in (first + offset for offset in range(unroll)):
                _add(part.tile, self.queries + (part.query * self.padded + at), self.padded, keys, at)
        part.tile.store(self.scores + (part.query * STRETCH + start - self.stretch + part.column), STRETCH)

    def _soften(self, query: Value) -> None:
        """Turn one query's scores into weights, and scale what it has summed to their new peak."""
        code = self.code
        oldest, newest = self._oldest_seen(query), self.positions[query]

        def vectors(start: Value) -> list[Pointer]:
            return [self.scores + (query * STRETCH + start - self.stretch + at) for at in range(0, PIECE, code.lanes)]

        peaks = code.variable(code.spread(self.peaks[query]))
        for start in self._pieces():
            with code.when(self.given.soft_cap.differs(0)):
                for scores in vectors(start):
                    scores.store(numerics.soft_cap(scores.load(), self.given.soft_cap.as_float()))
            with code.when((start < oldest) | (start + PIECE - 1 > newest)):
                for number, scores in enumerate(vectors(start)):
                    tokens = code.lane_numbers(start + number * code.lanes)
                    seen = (tokens >= oldest.trunc(I32)) & (tokens <= newest.trunc(I32))
                    scores.store(code.select(seen, scores.load(), float("-inf")))
            for scores in vectors(start):
                peaks.value = code.max(scores.load(), peaks.value)
        with code.when(peaks.value.any_above(self.peaks[query])):
            peak = peaks.value.fold(code.max)
            shrink = numerics.softmax_weight(code.spread(self.peaks[query] - peak))
            self.peaks[query] = peak
            sums = (self.sums + (query * self.padded + at) for at in range(0, self.padded, code.lanes))
            for each in (self.totals + query * code.lanes, *sums):
                each.store(each.load() * shrink)
        peak, totals = self.peaks[query], code.variable((self.totals + query * code.lanes).load())
        for start in self._pieces():
            for scores in vectors(start):
                weights = numerics.softmax_weight(scores.load() - peak)
                scores.store(weights)
                totals.value += weights
        (self.totals + query * code.lanes).store(totals.value)

    def _gather_in_place(self, start: Value, count: Value) -> None:
        code, span = self.code, self.span
        for part, weights in self._gathering(start, count, LONE_TILES):
            width = part.tile.vectors * code.lanes
            with code.loop(part.first - part.first % UNIT, part.end, UNIT) as at:
                unit, upcoming = self._unit(span.values, start + at), self._unit(span.keys, start + at + STRETCH)
                values = [span.value_reader(unit, part.column + offset) for offset in range(0, width, code.lanes)]
                with code.loop(code.max(part.first - at, 0), code.min(part.end - at, UNIT)) as token:
                    self._prefetch(upcoming + (part.column * UNIT + token * width), width)
                    _add(part.tile, weights + at + token, STRETCH, values, token)

    def _gather_widened(self, start: Value, count: Value) -> None:
        code, span = self.code, self.span
        units = {at: self._unit(span.values, start + at) for at in range(0, PIECE, UNIT)}
        with code.loop(0, UNIT) as token:
            for (at, unit), column in product(units.items(), range(0, self.padded, code.lanes)):
                (self.piece + ((at + token) * self.padded + column)).store(span.value_reader(unit, column)(token))
        for part, weights in self._gathering(start, count, SHARING_TILES):
            columns = (self.piece + (part.column + number * code.lanes) for number in range(part.tile.vectors))
            values: list[Reader] = [partial(_load, each, self.padded) for each in columns]
            with code.loop(part.first, part.end) as token:
                _add(part.tile, weights + token, STRETCH, values, token)

    def _gathering(self, start: Value, count: Value, heights: range) -> Iterator[tuple[_Part, Pointer]]:
        """Loop over tiles of the sums, with their weights. A value that one doesn't see may be anything, even NaN."""
        for part in self._parts(start, count, heights, self.padded):
            sums = self.sums + (part.query * self.padded + part.column)
            part.tile.load(sums, self.padded)
            yield part, self.scores + (part.query * STRETCH + start - self.stretch)
            part.tile.store(sums, self.padded)

    def _prefetch(self, start: Pointer, elements: int) -> None:
        for offset in range(0, elements * self.span.dtype.itemsize, CACHE_LINE):
            (start.of(I8) + offset).prefetch()


def _load(first: Pointer, stride: int, index: Value) -> Value:
    return (first + index * stride).load()


def _add(tile: Tile, scalars: Pointer, row_stride: int, vectors: list[Reader], index: Value) -> None:
    tile.add(lambda row: scalars[row * row_stride], lambda number: vectors[number](index))
