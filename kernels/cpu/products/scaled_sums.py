"""The scaled product's inner loops: the sums of one item's outputs for a block of rows, in vector registers."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from kvferry.kernels.cpu.emit import CACHE_LINE, F32, I8, I32, Code, Pointer, Value
from kvferry.kernels.cpu.products.coding import Coding, Slices
from kvferry.kernels.cpu.products.matrix import VECTORS_PER_ITEM
from kvferry.kernels.cpu.products.scaled_matrix import HALVES, STREAMS
from kvferry.kernels.cpu.tiles import Tile, row_tiles

AHEAD_WORDS = 256  # of each stream
PREFETCH_FROM_ROWS = 2  # for one row, the processor prefetches better by itself, unless unpacking holds it back

Operands = Callable[[Value, Value], Slices]  # of a stream, and a word of the group


class Group:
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


class Sums:
    def __init__(self, code: Code, coding: Coding) -> None:
        self.code, self.coding, self.width = code, coding, VECTORS_PER_ITEM * code.lanes
        self.rows, self.count, self.x, self.x_stride, self.weights, self.stream_words, *rest = code.arguments
        self.stored_factors, self.sums = rest[0].as_pointer(I8), rest[1].as_pointer(F32)
        self.factors = code.stack(F32, (1 + coding.has_lows) * self.width)

    def groups(self) -> Iterator[Group]:
        with self.code.loop(0, self.count) as number:
            self.coding.read_factors(self.stored_factors, number, self.factors)
            yield Group(self.coding, number, self.weights.as_pointer(I32), self.stream_words)

    def records(self, group: Group, row: Value) -> Pointer:
        """A row's inputs for the group. Those of the next rows follow."""
        return self.x.as_pointer(F32) + (group.number * self.x_stride + row * self.coding.record_words)

    def add(self, group: Group, heights: Sequence[int], operands: Operands) -> None:
        code, coding = self.code, self.coding
        for row, count in row_tiles(code, code.value(0), self.rows):
            records = self.records(group, row)
            for height in code.cases(count, heights):
                together = VECTORS_PER_ITEM if Tile.fits(code.target, height, VECTORS_PER_ITEM) else 2
                with code.loop(0, VECTORS_PER_ITEM, together) as vector:
                    tile = Tile(code, height, together, None if coding.in_floats else coding.multiply_add)
                    _multiply(tile, records, group, vector * HALVES, operands)
                    own = self.sums + (row * self.width + vector * code.lanes)
                    add_scaled(tile, coding, records, self.factors + vector * code.lanes, own)


def _multiply(tile: Tile, records: Pointer, group: Group, first_stream: Value, operands: Operands) -> None:
    code, coding = tile.code, group.coding
    streams = [first_stream + number for number in range(tile.vectors * HALVES)]

    def add(slices: list[Slices], inputs: Pointer, index: int) -> None:
        kind = F32 if coding.in_floats else I32
        tile.add(lambda row: inputs[row * coding.record_words + index].bitcast(kind), lambda n: slices[n](index))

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


def add_scaled(tile: Tile, coding: Coding, records: Pointer, factors: Pointer, sums: Pointer) -> None:
    code, width = tile.code, VECTORS_PER_ITEM * tile.code.lanes
    for row, totals in enumerate(tile.sums):
        scale, total = (records[row * coding.record_words + coding.operand_words + n] for n in range(2))
        for index, running in enumerate(totals):
            place, own = sums + (row * width + index * code.lanes), factors + index * code.lanes
            dot = running.value
            if not coding.in_floats:
                dot = code.fma(dot.sitofp(F32), scale, total) if coding.offset else dot.sitofp(F32) * scale
            result = code.fma(dot, own.load(), place.load())
            place.store(code.pin(code.fma((own + width).load(), total, result) if coding.has_lows else result))
