"""The matrix product, with bias, activation, soft cap and residual applied as it ends.

Weights stay in their own type and are widened in registers. Every output is one chain of multiply-adds in order of
input, whatever the tile, so a row's result doesn't depend on the rows beside it.
"""

from typing import Any, Generic, NamedTuple

import torch

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import CACHE_LINE, F32, I8, I32, Pointer, Value
from kvferry.kernels.cpu.matrix import PANELS_PER_ITEM
from kvferry.kernels.cpu.program import OperationCode, T, read_record
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.cpu.tiles import TILE_ROWS, Tile, row_tiles
from kvferry.kernels.operands import Activation

VECTORS_PER_ITEM = 2 * PANELS_PER_ITEM
INPUT_BLOCK_BYTES = 256 << 10  # of activations: they stay in the second-level cache while the weights stream by


class LinearArguments(NamedTuple, Generic[T]):
    x: T
    weights: T
    bias: T
    y: T
    inputs: T
    outputs: T
    column_items: T
    block_rows: T
    soft_cap: T
    accumulate: T


def block_rows(inputs: int) -> int:
    return min(16, max(6, INPUT_BLOCK_BYTES // (4 * inputs * TILE_ROWS))) * TILE_ROWS


def linear(module: Any, target: Target, dtype: torch.dtype, activation: Activation | None, gated: bool) -> None:
    code = OperationCode(module, target)
    given: LinearArguments[Value] = read_record(code.record, LinearArguments._fields, LinearArguments)
    column_item = code.item % given.column_items
    # Blocks of even size: a last one of a few rows would read all the weights for little work.
    blocks = (code.step.rows + given.block_rows - 1) // given.block_rows
    all_tiles = (code.step.rows + TILE_ROWS - 1) // TILE_ROWS
    block = code.item // given.column_items
    first, end = (code.min(all_tiles * edge // blocks * TILE_ROWS, code.step.rows) for edge in (block, block + 1))

    item_size = given.inputs * (VECTORS_PER_ITEM * code.lanes)
    weights = given.weights.as_pointer(numerics.stored_as(dtype)) + column_item * item_size
    # Each tile fetches its share of the next item's weights, so that memory stays busy throughout the arithmetic.
    tiles = (end - first + TILE_ROWS - 1) // TILE_ROWS
    ahead = code.variable(given.weights + (column_item + 1) * item_size * dtype.itemsize)
    sums = code.stack(F32, TILE_ROWS * VECTORS_PER_ITEM * code.lanes)

    for row, count in row_tiles(code, first, end):
        x = given.x.as_pointer(F32) + row * given.inputs
        for rows in code.cases(count, range(1, TILE_ROWS + 1)):
            panels = PANELS_PER_ITEM if Tile.fits(target, rows, VECTORS_PER_ITEM) else 1
            with code.loop(0, PANELS_PER_ITEM, panels) as panel:
                tile = Tile(code, rows, 2 * panels)
                start = weights + panel * given.inputs * (2 * code.lanes)
                ahead.value = _multiply(tile, x, start, given.inputs, dtype, ahead.value, tiles)
                tile.store(sums + panel * (2 * code.lanes), VECTORS_PER_ITEM * code.lanes)
        with code.loop(0, count) as offset:
            finished = sums + offset * (VECTORS_PER_ITEM * code.lanes)
            _finish_row(code, given, finished, row + offset, column_item, activation, gated)
    code.finish()


def _multiply(
    tile: Tile, x: Pointer, panels: Pointer, inputs: Value, dtype: torch.dtype, ahead: Value, tiles: Value
) -> Value:
    """Sum over all inputs, fetching from `ahead` on. Returns where the fetching stopped."""
    code, width = tile.code, 2 * tile.code.lanes
    unroll = 4
    lines = max(1, unroll * tile.vectors * code.lanes * dtype.itemsize // CACHE_LINE)
    stride = (tiles + CACHE_LINE - 1) // tiles
    fetch = code.variable(ahead)

    def add_input(index: Value) -> None:
        starts = [panels + (inputs * panel + index) * width for panel in range(tile.vectors // 2)]
        tile.add(lambda row: x[inputs * row + index], lambda vector: panel_vector(starts[vector // 2], vector % 2, dtype))

    whole = inputs - inputs % unroll
    with code.loop(0, whole, unroll) as index:
        for _ in range(lines):
            fetch.value.as_pointer(I8).prefetch()
            fetch.value += stride
        for offset in range(unroll):
            add_input(index + offset)
    with code.loop(whole, inputs) as index:
        add_input(index)
    return fetch.value


def panel_vector(panel_row: Pointer, which: int, dtype: torch.dtype) -> Value:
    """The first or second vector of one input's weights."""
    if dtype != torch.bfloat16:
        return numerics.widen((panel_row + which * panel_row.code.lanes).load(), dtype)
    words = panel_row.of(I32).load()
    return (words & -0x10000 if which else words << 16).cast("bitcast", F32)


def _finish_row(
    code: OperationCode,
    given: LinearArguments[Value],
    sums: Pointer,
    row: Value,
    column_item: Value,
    activation: Activation | None,
    gated: bool,
) -> None:
    width = VECTORS_PER_ITEM * code.lanes
    with code.when(given.bias.differs(0)):
        bias = given.bias.as_pointer(F32) + column_item * width
        for at in range(0, width, code.lanes):
            (sums + at).store((sums + at).load() + (bias + at).load())

    parts = 1 + gated
    column = column_item * (width // parts)
    y = given.y.as_pointer(F32) + (row * given.outputs + column)
    for at, mask in code.vectors(code.min(given.outputs - column, width // parts)):
        value = (sums + at * parts).load()
        if activation:
            value = numerics.activate(value, activation)
        result = code.variable(value * (sums + (at * 2 + code.lanes)).load() if gated else value)
        with code.when(given.soft_cap.differs(0)):
            result.value = numerics.soft_cap(result.value, given.soft_cap.as_float())
        with code.when(given.accumulate.differs(0)):
            result.value += (y + at).load(mask)
        (y + at).store(result.value, mask)
