"""The matrix product in floats.

Weights stay in their own type and are widened in registers. Every output is one chain of multiply-adds in order of
input, whatever the tile, so a row's result doesn't depend on the rows beside it.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import CACHE_LINE, F32, I8, I32, VOID, Code, Pointer, Value
from kvferry.kernels.cpu.products.matrix import PANELS_PER_ITEM, STREAMS, VECTORS_PER_ITEM, panel_start
from kvferry.kernels.cpu.products.product import Product
from kvferry.kernels.cpu.program import OperationCode
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.cpu.tiles import TILE_ROWS, Tile, row_tiles
from kvferry.kernels.operands import Activation, Clamp

INPUT_BLOCK_BYTES = 256 << 10  # of activations: they stay in the second-level cache while the weights stream by
UNROLL = 4


def block_rows(inputs: int) -> int:
    return min(16, max(6, INPUT_BLOCK_BYTES // (4 * inputs * TILE_ROWS))) * TILE_ROWS


def float_product(
    module: Any,
    target: Target,
    dtype: torch.dtype,
    activation: Activation | Clamp | None,
    gated: bool,
    routed: bool = False,
) -> None:
    _tile_function(module, target, dtype)
    code = OperationCode(module, target)
    work = _FloatProduct(code, dtype, activation, gated, routed)
    rows = work.end - work.first
    with code.when(rows.equals(1) & (work.first_panel % STREAMS).equals(0)):
        work.one_row()
    with code.when(rows > 1):
        work.many_rows()
    code.finish()


def panel_vector(panel_row: Pointer, which: int, dtype: torch.dtype) -> Value:
    """The first or second vector of one input's weights."""
    if dtype != torch.bfloat16:
        return numerics.widen((panel_row + which * panel_row.code.lanes).load(), dtype)
    words = panel_row.of(I32).load()
    return (words & -0x10000 if which else words << 16).bitcast(F32)


def _tile_function(module: Any, target: Target, dtype: torch.dtype) -> None:
    """The sums of a few rows and one item's panels. Meanwhile it fetches its share of the next item's.

    A function of its own, or else the activation's constants would take registers from the sums.
    """
    code = Code(module, target, "tile", 5 + 2 * PANELS_PER_ITEM)
    code.function.attributes.add("noinline")
    count, x, inputs, sums, tiles, first, second, *upcoming = code.arguments
    width, stored = 2 * code.lanes, numerics.stored_as(dtype)
    # Each half of each panel is a stream: several at once get more from memory than one.
    streams = [panel + inputs * (half * code.lanes * dtype.itemsize) for panel in upcoming for half in range(2)]
    fetched = code.variable(0)

    def fetch(share: int, step: Value) -> None:
        for stream, line in product(streams, range(0, share, CACHE_LINE)):
            (stream.as_pointer(I8) + fetched.value + line).prefetch()
        fetched.value += step

    for rows in code.cases(count, range(1, TILE_ROWS + 1)):
        together = PANELS_PER_ITEM if Tile.fits(target, rows, VECTORS_PER_ITEM) else 1
        share = UNROLL * together * width * dtype.itemsize // len(streams)  # bytes of each stream, a turn
        each_turn = partial(fetch, share, (tiles + share - 1) // tiles)
        with code.loop(0, PANELS_PER_ITEM, together) as panel:
            tile, panels = Tile(code, rows, 2 * together), [code.select(panel.equals(0), first, second), second]
            pointers = [each.as_pointer(stored) for each in panels[:together]]
            _multiply(tile, x.as_pointer(F32), inputs, pointers, dtype, each_turn)
            tile.store(sums.as_pointer(F32) + panel * width, PANELS_PER_ITEM * width)
    code.finish()


def _multiply(
    tile: Tile,
    x: Pointer,
    inputs: Value,
    panels: list[Pointer],
    dtype: torch.dtype,
    each_turn: Callable[[], object] = list,
) -> None:
    code, width = tile.code, 2 * tile.code.lanes
    rows = [x + inputs * row for row in range(tile.rows)]

    def add_input(first: Value, offset: int) -> None:
        weights = [start + first * width + offset * width for start in panels]
        tile.add(lambda n: (rows[n] + first)[offset], lambda n: panel_vector(weights[n // 2], n % 2, dtype))

    whole = inputs - inputs % UNROLL
    with code.loop(0, whole, UNROLL) as first:
        each_turn()
        for offset in range(UNROLL):
            add_input(first, offset)
    with code.loop(whole, inputs) as first:
        add_input(first, 0)


class _FloatProduct(Product):
    def __init__(
        self, code: OperationCode, dtype: torch.dtype, activation: Activation | Clamp | None, gated: bool, routed: bool
    ) -> None:
        super().__init__(code, activation, gated, routed)
        self.dtype, self.first_panel = dtype, self.item * PANELS_PER_ITEM
        self.width = 2 * code.lanes  # of a panel
        self.sums = code.stack(F32, TILE_ROWS * PANELS_PER_ITEM * self.width)

    def one_row(self) -> None:
        """Memory is the limit: read all the streams at once, for the next item too, and let the processor prefetch."""
        tile = Tile(self.code, 1, 2 * STREAMS)
        panels = [self._panel(self.first_panel + offset) for offset in range(STREAMS)]
        _multiply(tile, self._row(self.first), self.given.inputs, panels, self.dtype)
        tile.store(self.sums, 0)
        self.finish(self.sums, self.first, 2 * self.first_panel, 2 * STREAMS)

    def many_rows(self) -> None:
        code, given, first, end = self.code, self.given, self.first, self.end
        own_tiles = (end - first + TILE_ROWS - 1) // TILE_ROWS
        weights = [self._panel(self.first_panel + offset).address for offset in range(2 * PANELS_PER_ITEM)]
        fetched = code.variable(0)
        for row, count in row_tiles(code, first, end):
            ahead = (panel + fetched.value for panel in weights[PANELS_PER_ITEM:])
            operands = (count, self._row(row).address, given.inputs, self.sums.address, own_tiles)
            code.call("tile", VOID, *(each.ir for each in (*operands, *weights[:PANELS_PER_ITEM], *ahead)))
            fetched.value += given.inputs * (code.lanes * self.dtype.itemsize) // own_tiles
            with code.loop(0, count) as offset:
                sums = self.sums + offset * (PANELS_PER_ITEM * self.width)
                self.finish(sums, row + offset, 2 * self.first_panel, VECTORS_PER_ITEM)

    def _row(self, number: Value | int) -> Pointer:
        return self.given.x.as_pointer(F32) + self.given.inputs * number

    def _panel(self, number: Value) -> Pointer:
        given = self.given
        return given.weights.as_pointer(numerics.stored_as(self.dtype)) + panel_start(number, given.items, given.inputs)
