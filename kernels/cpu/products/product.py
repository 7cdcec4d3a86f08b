"""What the float and the integer product share: their blocks of rows, and how their sums become results."""

from typing import Generic, NamedTuple

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import F32, I32, I64, Pointer, Value
from kvferry.kernels.cpu.program import OperationCode, T
from kvferry.kernels.cpu.tiles import TILE_ROWS
from kvferry.kernels.operands import Activation, Clamp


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
    updates: T  # LoRA's, [row, gate|up], for the rows that have an adapter
    # Only if it is routed.
    blocks: T
    pairs: T  # the address of the number of rows


class Block(NamedTuple):
    """Some rows that go through one matrix together."""

    matrix: Value  # the number of an expert, or of an adapter's slot
    first: Value
    end: Value

    @classmethod
    def at(cls, blocks: Value, number: Value) -> "Block":
        record = blocks.as_pointer(I32) + number * len(cls._fields)
        return cls._make(record[index] for index in range(len(cls._fields)))


def block_edges(rows: Value, block_rows: Value, block: Value) -> tuple[Value, Value]:
    """Blocks are of even size: a last one of a few rows would read all the weights for little work."""
    blocks, tiles = ((rows + size - 1) // size for size in (block_rows, TILE_ROWS))
    first, end = (rows.code.min(tiles * edge // blocks * TILE_ROWS, rows) for edge in (block, block + 1))
    return first, end


class Product:
    """An item is four vectors of outputs, for one block of rows.

    If it is `routed`, each block has a matrix of its own, and each address of weights is that of a table of them.
    """

    def __init__(self, code: OperationCode, activation: Activation | Clamp | None, gated: bool, routed: bool) -> None:
        self.code, self.activation, self.gated, self.routed = code, activation, gated, routed
        given = code.read(ProductArguments[Value])
        self.item, block = code.item % given.items, code.item // given.items
        if routed:
            self.expert, self.first, self.end = Block.at(given.blocks, block)
            self.rows = given.pairs.as_pointer(I64)[0]
        else:
            self.rows = code.step.rows
            self.first, self.end = block_edges(self.rows, given.block_rows, block)
        self.given = given._replace(weights=self.own(given.weights), bias=self.own(given.bias))

    def own(self, address: Value) -> Value:
        return address.as_pointer(I64)[self.expert] if self.routed else address

    def finish(self, sums: Pointer, row: Value, first_vector: Value, vectors: int) -> None:
        """Bias, LoRA's update, activation, soft cap and residual."""
        code, given, width = self.code, self.given, vectors * self.code.lanes
        with code.when(given.bias.differs(0)):
            bias = given.bias.as_pointer(F32) + first_vector * code.lanes
            for offset in range(0, width, code.lanes):
                (sums + offset).store((sums + offset).load() + (bias + offset).load())

        parts = 1 + self.gated
        column = first_vector * code.lanes // parts
        y = given.y.as_pointer(F32) + (row * given.outputs + column)
        count = code.max(code.min(given.outputs - column, width // parts), 0)
        slots = code.step.adapter_of_row
        with code.when(given.updates.differs(0) & slots.differs(0)), code.when(slots.as_pointer(I32)[row] >= 0):
            updates = given.updates.as_pointer(F32) + (row * parts * given.outputs + column)
            for at, mask in code.vectors(count):
                for part in range(parts):
                    place = sums + (at * parts + part * code.lanes)
                    place.store(place.load() + (updates + (given.outputs * part + at)).load(mask))

        for at, mask in code.vectors(count):
            value = (sums + at * parts).load()
            if self.gated:
                value = numerics.gated(value, (sums + (at * 2 + code.lanes)).load(), self.activation)
            elif isinstance(self.activation, str):
                value = numerics.activate(value, self.activation)
            result = code.variable(value)
            with code.when(given.soft_cap.differs(0)):
                result.value = numerics.soft_cap(result.value, given.soft_cap.as_float())
            with code.when(given.accumulate.differs(0)):
                result.value += (y + at).load(mask)
            (y + at).store(result.value, mask)
