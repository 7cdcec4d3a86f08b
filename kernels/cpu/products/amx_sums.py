"""The scaled product's sums on AMX. A vector of a matrix's words is already a row of a tile of weights."""

from itertools import product

from kvferry.kernels.cpu import amx
from kvferry.kernels.cpu.amx import MOST_ROWS, ROW_BYTES, Tiles
from kvferry.kernels.cpu.emit import F32, I32, Value
from kvferry.kernels.cpu.products.matrix import VECTORS_PER_ITEM
from kvferry.kernels.cpu.products.scaled_matrix import HALVES
from kvferry.kernels.cpu.products.scaled_sums import Sums, add_scaled
from kvferry.kernels.cpu.tiles import Tile

PARTS = 2  # of an input in bfloat16: the nearest, and what that leaves. Each takes a row of a tile
BAND = MOST_ROWS // PARTS  # rows of inputs in a tile


def in_bfloat16(work: Sums) -> None:
    """Even one row goes through the tiles, since no other instruction rounds as they do."""
    code = work.code
    height = code.min(work.rows, BAND)
    last = work.rows - height  # the last band overlaps the one before, so that none reads past the inputs
    shapes: list[amx.Shape] = [(height * PARTS, ROW_BYTES)] * 6
    with amx.configured(code, shapes + [(MOST_ROWS, ROW_BYTES)] * 2) as tiles, code.loop(0, work.rows, 2 * BAND) as row:
        with code.when(row >= last):
            _bands(work, tiles, [last], height, code.value(0))
        with code.when(row < last), code.loop(0, VECTORS_PER_ITEM, 2) as vector:
            _bands(work, tiles, [row, code.min(row + BAND, last)], height, vector)


def _bands(work: Sums, tiles: Tiles, firsts: list[Value], height: Value, first_vector: Value) -> None:
    """One band by four vectors, or two by two. Tiles 0 to 3 are sums, 4 and 5 inputs, and 6 and 7 weights."""
    code, vectors = work.code, 4 // len(firsts)
    for tile in range(4):
        tiles.zero(tile)
    for group in work.groups():
        for half in range(HALVES):
            for band, first in enumerate(firsts):
                tiles.load(4 + band, work.records(group, first) + half * group.words, 4 * work.coding.operand_words)
            for vector in range(vectors):
                weights = 6 + vector % 2
                tiles.load(weights, group.address((first_vector + vector) * HALVES + half, code.value(0)), ROW_BYTES)
                for band in range(len(firsts)):
                    tiles.multiply_add("bf16ps", band * vectors + vector, 4 + band, weights)
    parts = code.stack(F32, MOST_ROWS * code.lanes)
    for tile, (first, vector) in enumerate(product(firsts, range(vectors))):
        tiles.store(tile, parts, ROW_BYTES)
        with code.loop(0, height) as row:
            nearest, rest = ((parts + (row * PARTS + part) * code.lanes).load() for part in range(PARTS))
            (work.sums + ((first + row) * work.width + (first_vector + vector) * code.lanes)).store(nearest + rest)


def in_bytes(work: Sums) -> None:
    """For a whole tile of rows or more. A group's dot products are exact, so fewer rows get the same bits by VNNI.

    Tiles 0 to 2 take turns as sums, 3 is inputs, and the rest are the weights of the four vectors.
    """
    code, coding, depth = work.code, work.coding, work.coding.operand_words
    weights = code.stack(I32, VECTORS_PER_ITEM * depth * code.lanes)
    dots = code.stack(I32, MOST_ROWS * work.width)
    shapes: list[amx.Shape] = [*[(MOST_ROWS, ROW_BYTES)] * 3, (MOST_ROWS, 4 * depth), *[(depth, ROW_BYTES)] * 4]
    with amx.configured(code, shapes) as tiles:
        for group in work.groups():
            for vector in range(VECTORS_PER_ITEM):
                own = weights + vector * depth * code.lanes
                for place, (half, word) in enumerate(product(range(HALVES), range(group.words))):
                    slices = group.held(code.value(vector * HALVES + half), code.value(word))
                    for index in range(coding.slices):
                        (own + (place * coding.slices + index) * code.lanes).store(slices(index))
                tiles.load(4 + vector, own, ROW_BYTES)
            with code.loop(0, work.rows, MOST_ROWS) as start:
                first = code.min(start, work.rows - MOST_ROWS)  # the last tile overlaps the one before
                tiles.load(3, work.records(group, first), 4 * coding.record_words)
                for vector in range(VECTORS_PER_ITEM):
                    tiles.zero(vector % 3)
                    tiles.multiply_add("bsud", vector % 3, 3, 4 + vector)
                    tiles.store(vector % 3, dots + vector * code.lanes, 4 * work.width)
                with code.loop(start, first + MOST_ROWS) as row:
                    exact = Tile(code, 1, VECTORS_PER_ITEM, coding.multiply_add)
                    exact.load(dots + (row - first) * work.width, 0)
                    add_scaled(exact, coding, work.records(group, row), work.factors, work.sums + row * work.width)
