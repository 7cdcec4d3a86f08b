"""LoRA's updates of a product: `shrink` multiplies rows by their adapter's A, and `expand` multiplies that by its B.

Both take blocks of rows that share an adapter, and read its weights front to back, once. Each sum has a fixed order
that only the adapter's own ranks decide. The product then adds the updates as it ends.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvferry.kernels.adapters import AdapterShape, LowRank, MatrixAdapters
from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import CACHE_LINE, F32, I8, I32, I64, Pointer, Value
from kvferry.kernels.cpu.products.float_product import panel_vector
from kvferry.kernels.cpu.products.matrix import Arena
from kvferry.kernels.cpu.products.product import Block
from kvferry.kernels.cpu.program import OperationCode, T, as_word, read_record
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.cpu.tiles import TILE_ROWS, Tile, row_tiles

VECTORS = 4  # in a panel: of A, one for each of four ranks; of B, neighbouring outputs
PANELS_PER_ITEM = 8  # of B
AHEAD_BYTES = 4096


class Segment(NamedTuple, Generic[T]):
    """One segment of one slot. The ranks and the panels of a slot's segments are numbered through."""

    first_rank: T
    end_rank: T
    first_panel: T
    end_panel: T
    first_output: T
    end_output: T
    start: T  # of its panels of B, in elements
    scale: T


class AdapterArguments(NamedTuple, Generic[T]):
    x: T
    x_width: T
    y: T
    y_width: T
    weights: T
    slot_size: T  # in elements
    table: T  # int64 [slot, segment, the fields of `Segment`]
    segments: T
    items: T  # for each block of rows


class CpuAdapters(MatrixAdapters):
    """A slot has no gaps, whatever its ranks, so that what lies ahead in memory is what is needed next."""

    def __init__(self, shape: AdapterShape, dtype: torch.dtype, lanes: int, arena: Arena) -> None:
        self.shape, self._lanes = shape, lanes
        self._panels = [-(-outputs // (VECTORS * lanes)) for outputs in shape.segments]
        self.shrink_items = -(-len(shape.segments) * shape.max_rank // VECTORS)
        self.expand_items = -(-sum(self._panels) // PANELS_PER_ITEM)
        vectors = (self.shrink_items * -(-shape.inputs // lanes), sum(self._panels) * shape.max_rank)
        self.a, self.b = (
            arena.take(shape.slots * count * VECTORS * lanes, dtype).view(shape.slots, -1) for count in vectors
        )
        self.table = torch.zeros(shape.slots, len(shape.segments), len(Segment._fields), dtype=torch.int64)
        for slot in range(shape.slots):
            self.fill(slot, [None] * len(shape.segments))

    def fill(self, slot: int, updates: Sequence[LowRank | None]) -> None:
        lanes, rank, panel, output, start = self._lanes, 0, 0, 0, 0
        records = []
        for update, outputs, panels in zip(updates, self.shape.segments, self._panels, strict=True):
            ranks, scale = (len(update.a), float(update.scale)) if update else (0, 0.0)
            edges = (rank, rank + ranks, panel, panel + panels, output, output + outputs)
            records.append(Segment(*edges, start, as_word(scale)))
            if update:
                assert ranks <= self.shape.max_rank and update.b.shape == (outputs, ranks)
                b = _padded(update.b, VECTORS * lanes, 1).view(panels, VECTORS, lanes, ranks)
                start += _write(self.b[slot, start:], b.permute(0, 3, 1, 2))
            rank, panel, output = edges[1::2]
        if rank:
            a = _padded(torch.cat([update.a for update in updates if update]), VECTORS, lanes)
            _write(self.a[slot], a.view(-1, VECTORS, -(-self.shape.inputs // lanes), lanes).transpose(1, 2))
        self.table[slot] = torch.tensor(records)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return functional.pad(matrix, (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows)).contiguous()


def _write(memory: Tensor, panels: Tensor) -> int:
    """Lays [..., vector, lane] out as `panel_vector` reads it, and returns how many elements that took."""
    pairs: Tensor = panels.unflatten(-2, (-1, 2))
    if memory.dtype == torch.bfloat16:
        pairs = pairs.transpose(-1, -2)
    memory[: pairs.numel()].view(pairs.shape).copy_(pairs)
    return pairs.numel()


def shrink(module: Any, target: Target, dtype: torch.dtype) -> None:
    """An item is four ranks. Each lane sums its share of the inputs, and the lanes are added last."""
    work = _Work(OperationCode(module, target), dtype)
    code, given = work.code, work.given
    first_rank = work.item * VECTORS
    with code.when(first_rank < work.segment(given.segments - 1).end_rank):
        panels = work.weights + first_rank * ((given.x_width + code.lanes - 1) // code.lanes * code.lanes)
        for tile, xs, ys in work.tiles():
            for at, mask in code.vectors(given.x_width):
                work.add(tile, [(x + at).load(mask) for x in xs], panels + at * VECTORS)
            for y, sums in zip(ys, tile.sums, strict=True):
                for index, total in enumerate(sums):
                    y[first_rank + index] = total.value.fold(Value.__add__)
    code.finish()


def expand(module: Any, target: Target, dtype: torch.dtype) -> None:
    """An item is a few panels, which may be of several segments."""
    work = _Work(OperationCode(module, target), dtype)
    code, width = work.code, VECTORS * work.code.lanes
    with code.loop(0, work.given.segments) as number:
        segment = work.segment(number)
        first = code.max(work.item * PANELS_PER_ITEM, segment.first_panel) - segment.first_panel
        end = code.min((work.item + 1) * PANELS_PER_ITEM, segment.end_panel) - segment.first_panel
        ranks = segment.end_rank - segment.first_rank
        with code.loop(first, end) as panel:
            for tile, xs, ys in work.tiles():
                with code.loop(0, ranks) as rank:
                    weights = work.weights + (segment.start + (panel * ranks + rank) * width)
                    work.add(tile, [x[segment.first_rank + rank] for x in xs], weights)
                output = segment.first_output + panel * width
                # A masked store is slow on AMD's older cores, so only a segment's last panel has them.
                for is_whole in code.cases((output + width <= segment.end_output).zext(I64), (0, 1)):
                    for index in range(VECTORS):
                        column = output + index * code.lanes
                        mask = None if is_whole else code.lane_numbers(column) < segment.end_output.trunc(I32)
                        for y, sums in zip(ys, tile.sums, strict=True):
                            (y + column).store(sums[index].value * segment.scale.as_float(), mask)
    code.finish()


class _Work:
    """One item's block of rows, and their slot."""

    def __init__(self, code: OperationCode, dtype: torch.dtype) -> None:
        self.code, self.dtype = code, dtype
        self.given = given = code.read(AdapterArguments[Value])
        self.item = code.item % given.items
        self.block = Block.at(code.step.adapter_blocks, code.item // given.items)
        self.weights = given.weights.as_pointer(numerics.stored_as(dtype)) + self.block.matrix * given.slot_size

    def segment(self, number: Value) -> Segment[Value]:
        place = self.block.matrix * self.given.segments + number
        return read_record(self.given.table + place * (8 * len(Segment._fields)), Segment[Value])

    def tiles(self) -> Iterator[tuple[Tile, list[Pointer], list[Pointer]]]:
        """Loop over the block's tiles, with where each of their rows is read and written."""
        code, given = self.code, self.given
        most = max(rows for rows in range(1, TILE_ROWS + 1) if Tile.fits(code.target, rows, VECTORS))
        for first, count in row_tiles(code, self.block.first, self.block.end, most):
            for height in code.cases(count, range(1, most + 1)):
                rows = [code.step.rows_by_adapter.as_pointer(I32)[first + offset] for offset in range(height)]
                xs = [given.x.as_pointer(F32) + row * given.x_width for row in rows]
                ys = [given.y.as_pointer(F32) + row * given.y_width for row in rows]
                yield Tile(code, height, VECTORS), xs, ys

    def add(self, tile: Tile, inputs: list[Value], panel: Pointer) -> None:
        lanes = self.code.lanes
        for line in range(0, VECTORS * lanes * self.dtype.itemsize, CACHE_LINE):
            (panel.of(I8) + (AHEAD_BYTES + line)).prefetch()
        tile.add(inputs.__getitem__, lambda n: panel_vector(panel + n // 2 * 2 * lanes, n % 2, self.dtype))
