"""Gives the kernels of packed weights their tiles, grids and arguments."""

import torch
import triton
from torch import Tensor

from kvferry.kernels.cuda.fused import packed_kernels as kernels
from kvferry.kernels.cuda.fused.product import Tiles
from kvferry.kernels.cuda.fused.rows import PLAIN, Rows
from kvferry.kernels.cuda.packed import TILE_COLUMNS, CudaPackedMatrix
from kvferry.kernels.cuda.streams import HOPPER, Streams
from kvferry.kernels.operands import FP8
from kvferry.kernels.packing import Packing

# All the 16-bit ones use the same tensor-core instruction, and so give the same bits.
FEW_ROWS = Tiles(16, 64, TILE_COLUMNS, 4, 4)
SOME_ROWS = Tiles(64, 64, TILE_COLUMNS, 4, 3)
MANY_ROWS = Tiles(128, 128, TILE_COLUMNS, 8, 3)
HOPPER_FP8 = Tiles(256, 128, TILE_COLUMNS, 8, 4)  # it needs 192 KiB of shared memory
FLOAT32 = Tiles(16, 32, TILE_COLUMNS, 4, 1)
RESIDENT = {FEW_ROWS: 4, SOME_ROWS: 2}  # programs that a multiprocessor runs at once
MOST_PARTS = 8
LEAST_SHARE = 4  # tiles of columns in a part. Fewer wouldn't fill the pipeline.
TILE = 512  # columns of one program, in the small kernels


def product(
    x: Tensor,
    matrix: CudaPackedMatrix,
    streams: Streams,
    invariant: bool,
    add_to: Tensor | None = None,
    rows: Rows = PLAIN,
    matrices: int = 1,
) -> Tensor:
    """`x @ matrix.T + bias`, with a gate's outputs first. With `rows`, the matrix is the first of a stack."""
    count, outputs, packing, dtype = len(x) * rows.repeat, len(matrix.bias), matrix.packing, x.dtype
    result = x.new_empty(count, outputs) if add_to is None else add_to
    assert x.is_contiguous() and result.is_contiguous()
    if matrix.order is not None:
        x, rows = _gathered(x, matrix.order, rows), rows._replace(repeat=1)
    x, x_scales = _rounded(x, matrix.tiles * TILE_COLUMNS) if matrix.fp8_product else (x, None)

    tiles = _tiles_for(count / matrices, matrix, dtype, streams.capability)
    grid = triton.cdiv(outputs, tiles.outputs), rows.tiles(count, tiles.rows)
    # Too few programs would leave the card idle, so they split the columns, which changes the order of the sums.
    wanted = streams.multiprocessors * RESIDENT.get(tiles, 1)
    parts = 1 if invariant else max(1, min(MOST_PARTS, matrix.tiles // LEAST_SHARE, wanted // (grid[0] * grid[1])))
    sums = result if parts == 1 else result.new_empty(parts, count, outputs, dtype=torch.float32)
    kernels.multiply_packed[*grid, parts](
        *(x, x_scales, matrix.codes.view(FP8 if matrix.fp8_product else torch.uint16)),
        *(matrix.scales, matrix.zeros, matrix.row_scales, matrix.bias, sums),
        *(rows.chosen, rows.order, rows.spans, count, triton.cdiv(matrix.tiles, parts)),
        REPEAT=rows.repeat,
        MATRICES=matrices,
        OUTPUTS=outputs,
        COLUMNS=x.shape[1],
        ELEMENT=packing.element,
        SCALE=packing.scale,
        GROUP=packing.group,
        GROUPS=packing.groups(matrix.columns),
        IN_WEIGHTS=_is_exact(packing) and (tiles != FEW_ROWS or invariant),  # few rows have few sums to scale
        LANES=matrix.lanes,
        SPAN=matrix.span,
        STEP=matrix.step,
        ADD=sums is add_to,
        TILE_ROWS=tiles.rows,
        TILE_OUTPUTS=tiles.outputs,
        TILE_COLUMNS=tiles.inputs,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    if parts > 1:
        kernels.sum_parts[count, triton.cdiv(outputs, TILE)](
            sums, result, parts, WIDTH=outputs, ADD=add_to is not None, TILE_PARTS=MOST_PARTS, TILE=TILE
        )
    return result


def _tiles_for(rows: float, matrix: CudaPackedMatrix, dtype: torch.dtype, capability: tuple[int, int]) -> Tiles:
    """For this many rows to a matrix."""
    if dtype == torch.float32:
        return FLOAT32
    if rows <= FEW_ROWS.rows:
        return FEW_ROWS
    # Each group of a tile needs a sum of its own in the registers, unless its scale goes into the weights.
    if rows <= SOME_ROWS.rows or (matrix.step < TILE_COLUMNS and not _is_exact(matrix.packing)):
        return SOME_ROWS
    widest = capability[0] == HOPPER and matrix.fp8_product and not matrix.packing.group
    return HOPPER_FP8 if widest and rows >= 4 * HOPPER_FP8.rows else MANY_ROWS


def _is_exact(packing: Packing) -> bool:
    """Whether 16 bits hold a code times its scale."""
    return packing.element == "e2m1" and packing.scale in ("e8m0", "e4m3")


def _gathered(x: Tensor, order: Tensor, rows: Rows) -> Tensor:
    """Each row of the result gets the inputs in its matrix's order."""
    result = x.new_empty(len(x) * rows.repeat, len(order))
    kernels.gather_columns[len(result), triton.cdiv(len(order), TILE)](
        x, order, rows.chosen, result, REPEAT=rows.repeat, INPUTS=x.shape[1], COLUMNS=len(order), TILE=TILE
    )
    return result


def _rounded(x: Tensor, padded: int) -> tuple[Tensor, Tensor]:
    codes, scales = x.new_empty(len(x), padded, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    tile = min(8192, triton.next_power_of_2(padded))
    kernels.round_to_fp8[(len(x),)](
        x, codes, scales, WIDTH=x.shape[1], PADDED=padded, TILE=tile, num_warps=max(1, tile // 512)
    )
    return codes.view(FP8), scales
