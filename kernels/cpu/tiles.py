"""The block of sums that matrix products and attention keep in registers."""

from collections.abc import Callable, Iterator

from kvferry.kernels.cpu.emit import I32, Code, Pointer, Value
from kvferry.kernels.cpu.target import Target

TILE_ROWS = 6

MultiplyAdd = Callable[[Value, Value, Value], Value]


class Tile:
    """`rows` x `vectors` running sums: floats, or integers with the operation `dot`."""

    def __init__(self, code: Code, rows: int, vectors: int, dot: MultiplyAdd | None = None) -> None:
        self.code, self.rows, self.vectors = code, rows, vectors
        self._multiply_add, zero = (dot, code.value(0, I32)) if dot else (code.fma, code.value(0.0))
        self.sums = [[code.variable(code.spread(zero)) for _ in range(vectors)] for _ in range(rows)]

    @staticmethod
    def fits(target: Target, rows: int, vectors: int) -> bool:
        """Whether the sums, the shorter side's operands and two temporaries all have a register."""
        return rows * vectors + min(rows, vectors) + 2 <= target.registers

    def add(self, scalar: Callable[[int], Value], vector: Callable[[int], Value]) -> None:
        """sums[r][v] += scalar(r) * vector(v), holding the shorter side in registers.

        Each sum is pinned: left to itself, LLVM starts the next loads early and spills the sums to make room.
        """
        code = self.code
        if self.vectors <= self.rows:
            vectors = [vector(index) for index in range(self.vectors)]
            for row, sums in enumerate(self.sums):
                factor = code.spread(scalar(row))
                for total, values in zip(sums, vectors, strict=True):
                    total.value = code.pin(self._multiply_add(factor, values, total.value))
        else:
            factors = [code.spread(scalar(row)) for row in range(self.rows)]
            for index in range(self.vectors):
                values = vector(index)
                for sums, factor in zip(self.sums, factors, strict=True):
                    sums[index].value = code.pin(self._multiply_add(factor, values, sums[index].value))

    def load(self, memory: Pointer, row_stride: int) -> None:
        for row, sums in enumerate(self.sums):
            for index, total in enumerate(sums):
                total.value = (memory + (row * row_stride + index * self.code.lanes)).load()

    def store(self, memory: Pointer, row_stride: int) -> None:
        for row, sums in enumerate(self.sums):
            for index, total in enumerate(sums):
                (memory + (row * row_stride + index * self.code.lanes)).store(total.value)


def row_tiles(code: Code, first: Value, end: Value, most: int = TILE_ROWS) -> Iterator[tuple[Value, Value]]:
    """Loop over (first row, count) of the fewest tiles that cover the rows. Eight rows are 4 + 4, not 6 + 2."""
    rows = end - first
    tiles = (rows + most - 1) // most
    size, larger = rows // tiles, rows % tiles
    with code.loop(0, tiles) as tile:
        yield first + tile * size + code.min(tile, larger), code.select(tile < larger, size + 1, size)
