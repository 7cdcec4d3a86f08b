"""The matrix product of weights that have a scale for each group.

It mostly works in integers, of which a processor multiplies two or four in the time of one float. A group's dot product
has a fixed order, and the groups are added up in order, so a row's result doesn't depend on the rows beside it.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, Generic, NamedTuple

from kvferry.kernels.cpu.emit import CACHE_LINE, F32, I8, I32, VOID, Code, Pointer, Value
from kvferry.kernels.cpu.products.coding import Coding, Slices
from kvferry.kernels.cpu.products.matrix import VECTORS_PER_ITEM
from kvferry.kernels.cpu.products.product import Product
from kvferry.kernels.cpu.products.scaled_inputs import record_words
from kvferry.kernels.cpu.products.scaled_matrix import HALVES, STREAMS
from kvferry.kernels.cpu.program import OperationCode, T
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.cpu.tiles import TILE_ROWS, Tile, row_tiles
from kvferry.kernels.operands import Activation, Clamp

BLOCK_ROWS = 48  # their sums stay in the first-level cache, beside one group's weights
AHEAD_WORDS = 256  # of each stream
PREFETCH_FROM_ROWS = 2  # for one row, the processor prefetches better by itself, unless unpacking holds it back

Operands = Callable[[Value, Value], Slices]  # of a stream, and a word of the group


class WeightArguments(NamedTuple, Generic[T]):
    factors: T
    factor_bytes: T  # of an item
    groups: T
    stream_words: T


def scaled_product(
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
        product.own(weights.factors) + product.item * weights.factor_bytes,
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
    work = _Sums(code, coding)
    if coding.unpacks_once:
        with code.when(work.rows.equals(1)):
            for group in work.groups():
                work.add(group, [1], group.held)
        with code.when(work.rows > 1):
            for group in work.groups():
                work.add(group, range(2, TILE_ROWS + 1), group.unpacked())
    else:
        for group in work.groups():
            work.add(group, range(1, TILE_ROWS + 1), group.reloaded)
    code.finish()


class _Group:
    """One group of an item's weights, and three kinds of `Operands` from it."""

    def __init__(self, coding: Coding, number: Value, weights: Pointer, stream_words: Value) -> None:
        self.code, self.coding, self.number, self.stream_words = number.code, coding, number, stream_words
        self.words = coding.words // HALVES  # in each stream
        self.start = weights + number * (self.words * self.code.lanes)

    def address(self, stream: Value, word: Value) -> Pointer:
        return self.start + stream * self.stream_words + word * self.code.lanes

    def reloaded(self, stream: Value, word: Value) -> Slices:
        """A large tile has no register to spare for the word."""
        return lambda index: self.held(stream, word)(index)

    def held(self, stream: Value, word: Value) -> Slices:
        return self.coding.unpack(self.address(stream, word).load())

    def unpacked(self) -> Operands:
        """Unpacks the whole group now, into the first-level cache."""
        code, size = self.code, self.coding.slices * self.code.lanes
        memory = code.stack(F32 if self.coding.in_floats else I32, STREAMS * self.words * size)

        def place(stream: Value, word: Value, index: int) -> Pointer:
            return memory + word * (STREAMS * size) + stream * size + index * code.lanes

        with code.loop(0, self.words) as word:
            for stream in map(code.value, range(STREAMS)):
                slices = self.held(stream, word)
                for index in range(self.coding.slices):
                    place(stream, word, index).store(slices(index))
        return lambda stream, word: lambda index: place(stream, word, index).load()


class _Sums:
    def __init__(self, code: Code, coding: Coding) -> None:
        self.code, self.coding, self.width = code, coding, VECTORS_PER_ITEM * code.lanes
        self.rows, self.count, self.x, self.x_stride, self.weights, self.stream_words, *rest = code.arguments
        self.stored_factors, self.sums = rest[0].as_pointer(I8), rest[1].as_pointer(F32)
        self.factors = code.stack(F32, (1 + coding.has_lows) * self.width)

    def groups(self) -> Iterator[_Group]:
        with self.code.loop(0, self.count) as number:
            self.coding.read_factors(self.stored_factors, number, self.factors)
            yield _Group(self.coding, number, self.weights.as_pointer(I32), self.stream_words)

    def add(self, group: _Group, heights: Sequence[int], operands: Operands) -> None:
        code, coding = self.code, self.coding
        for row, count in row_tiles(code, code.value(0), self.rows):
            records = self.x.as_pointer(F32) + (group.number * self.x_stride + row * record_words(coding))
            for height in code.cases(count, heights):
                together = VECTORS_PER_ITEM if Tile.fits(code.target, height, VECTORS_PER_ITEM) else 2
                with code.loop(0, VECTORS_PER_ITEM, together) as vector:
                    tile = Tile(code, height, together, None if coding.in_floats else coding.multiply_add)
                    _multiply(tile, records, group, vector * HALVES, operands)
                    own = self.sums + (row * self.width + vector * code.lanes)
                    _add_scaled(tile, coding, records, self.factors + vector * code.lanes, own)


def _multiply(tile: Tile, records: Pointer, group: _Group, first_stream: Value, operands: Operands) -> None:
    code, coding = tile.code, group.coding
    streams = [first_stream + number for number in range(tile.vectors * HALVES)]

    def add(slices: list[Slices], inputs: Pointer, index: int) -> None:
        kind = F32 if coding.in_floats else I32
        tile.add(lambda row: inputs[row * record_words(coding) + index].bitcast(kind), lambda n: slices[n](index))

    ahead = AHEAD_WORDS // 2 if coding.unpacks_once else AHEAD_WORDS  # such words are used up more slowly
    unroll = min(group.words, max(1, 4 // coding.slices))
    with code.loop(0, group.words, unroll) as first:
        # A few lines in each turn, so that memory is busy all the while. A burst would stall the multiplications.
        if tile.rows >= PREFETCH_FROM_ROWS or coding.unpacks_once:
            for line, stream in product(range(0, unroll * code.lanes, CACHE_LINE // 4), streams):
                (group.address(stream, first) + (ahead + line)).prefetch(level=1)
        for offset, half in product(range(unroll), range(HALVES)):
            slices = [operands(stream, first + offset) for stream in streams[half::HALVES]]
            inputs = records + first * coding.slices + (offset + half * group.words) * coding.slices
            for index in range(coding.slices):
                add(slices, inputs, index)


def _add_scaled(tile: Tile, coding: Coding, records: Pointer, factors: Pointer, sums: Pointer) -> None:
    code, width = tile.code, VECTORS_PER_ITEM * tile.code.lanes
    for row, totals in enumerate(tile.sums):
        scale, total = (records[row * record_words(coding) + coding.operand_words + n] for n in range(2))
        for index, running in enumerate(totals):
            place, own = sums + (row * width + index * code.lanes), factors + index * code.lanes
            dot = running.value
            if not coding.in_floats:
                dot = code.fma(dot.sitofp(F32), scale, total) if coding.offset else dot.sitofp(F32) * scale
            result = code.fma(dot, own.load(), place.load())
            place.store(code.pin(code.fma((own + width).load(), total, result) if coding.has_lows else result))
