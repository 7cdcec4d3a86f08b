"""What the float and the integer product share: their blocks of rows, and how their sums become results."""

from typing import Generic, NamedTuple

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import F32, Pointer, Value
from kvferry.kernels.cpu.program import OperationCode, T
from kvferry.kernels.cpu.tiles import TILE_ROWS
from kvferry.kernels.operands import Activation


class ProductArguments(NamedTuple, Generic[T]):
    """The first arguments of a product."""

    x: T
    weights: T
    bias: T
    y: T
    inputs: T
    outputs: T
    items: T  # for each block of rows
    block_rows: T
    soft_cap: T
    accumulate: T


class Product:
    """An item is four vectors of outputs, for one block of rows."""

    def __init__(self, code: OperationCode, activation: Activation | None, gated: bool) -> None:
        self.code, self.activation, self.gated = code, activation, gated
        self.given = code.read(ProductArguments[Value])
        self.item = code.item % self.given.items

    def own_rows(self) -> tuple[Value, Value]:
        """Blocks are of even size: a last one of a few rows would read all the weights for little work."""
        code, rows = self.code, self.code.step.rows
        blocks, tiles = ((rows + size - 1) // size for size in (self.given.block_rows, TILE_ROWS))
        block = code.item // self.given.items
        first, end = (code.min(tiles * edge // blocks * TILE_ROWS, rows) for edge in (block, block + 1))
        return first, end

    def finish(self, sums: Pointer, row: Value, first_vector: Value, vectors: int) -> None:
        """Bias, activation, soft cap and residual."""
        code, given, width = self.code, self.given, vectors * self.code.lanes
        with code.when(given.bias.differs(0)):
            bias = given.bias.as_pointer(F32) + first_vector * code.lanes
            for offset in range(0, width, code.lanes):
                (sums + offset).store((sums + offset).load() + (bias + offset).load())

        parts = 1 + self.gated
        column = first_vector * code.lanes // parts
        y = given.y.as_pointer(F32) + (row * given.outputs + column)
        for at, mask in code.vectors(code.max(code.min(given.outputs - column, width // parts), 0)):
            value = (sums + at * parts).load()
            if self.activation:
                value = numerics.activate(value, self.activation)
            result = code.variable(value * (sums + (at * 2 + code.lanes)).load() if self.gated else value)
            with code.when(given.soft_cap.differs(0)):
                result.value = numerics.soft_cap(result.value, given.soft_cap.as_float())
            with code.when(given.accumulate.differs(0)):
                result.value += (y + at).load(mask)
            (y + at).store(result.value, mask)
