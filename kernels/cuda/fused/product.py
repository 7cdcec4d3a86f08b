"""Our own matrix product, for routed experts and for batch invariance.

Each output is one sum over the inputs, in their order. No sum is split between programs, as cuBLAS does for few rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry.kernels.cuda.fused.kernels import activated, sigmoid, tanh
from kvferry.kernels.cuda.matrices import CudaMatrix
from kvferry.kernels.operands import Activation, Clamp


class Tiles(NamedTuple):
    rows: int
    outputs: int  # a gated product has half as many of each part
    inputs: int
    warps: int
    stages: int


# All fit 99 KiB of shared memory.
FEW_ROWS = Tiles(16, 64, 128, 4, 4)
# These two use the same tensor-core instruction, and so give the same bits.
SOME_ROWS = Tiles(64, 64, 64, 4, 5)
MANY_ROWS = Tiles(128, 128, 64, 8, 3)
FLOAT32 = Tiles(16, 64, 32, 4, 2)  # without tensor cores, larger tiles run out of registers


class Rows(NamedTuple):
    """Which matrix each row of the result takes. The default is a plain product."""

    repeat: int = 1  # each row of the input gives this many of the result
    chosen: Tensor | None = None  # each row's matrix. Every row then has a tile to itself.
    order: Tensor | None = None  # or else the rows, sorted by their matrix,
    spans: Tensor | None = None  # and [matrix, first|count] of them


PLAIN = Rows()


@triton.jit
def _own_span(
    spans: tl.tensor, slot: tl.tensor, COUNT: tl.constexpr, TILE_COUNT: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Each matrix's rows are cut into tiles. This is one tile's matrix, first row and rows, or no rows past the end."""
    matrices = tl.arange(0, TILE_COUNT)
    firsts = tl.load(spans + 2 * matrices, mask=matrices < COUNT, other=0)
    counts = tl.load(spans + 2 * matrices + 1, mask=matrices < COUNT, other=0)
    tiles = tl.cdiv(counts, TILE)
    done = (slot - tl.cumsum(tiles, 0) + tiles) * TILE
    own = (done >= 0) & (done < counts)
    matrix, first = tl.sum(tl.where(own, matrices, 0), 0), tl.sum(tl.where(own, firsts + done, 0), 0)
    return matrix, first, tl.sum(tl.where(own, counts - done, 0), 0)


@triton.jit(do_not_specialize=["rows"])
def multiply_tiles(
    x: tl.tensor,
    weight: tl.tensor,  # [matrix, gate|up, output, input]
    bias: tl.tensor,  # or None
    result: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    rows: tl.tensor,
    cap: tl.tensor,  # or None
    limit: tl.tensor,  # of the clamped activation, or None
    alpha: tl.tensor,
    REPEAT: tl.constexpr,
    MATRICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    TILE_MATRICES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    # Programs that run at the same time share rows and weights, which then come from the L2 cache.
    slot, column = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    members = tl.arange(0, TILE_ROWS)
    if order is not None:
        matrix, first, count = _own_span(spans, slot, MATRICES, TILE_MATRICES, TILE_ROWS)
        if count == 0:
            return
        real = members < count
        own = tl.load(order + first + members, mask=real, other=0)
    elif chosen is not None:
        matrix, own, real = tl.load(chosen + slot), slot + members, members == 0
    else:
        matrix, own = tl.zeros([], tl.int32), slot * TILE_ROWS + members
        real = own < rows

    outputs, inputs = column * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS), tl.arange(0, TILE_INPUTS)
    # Outputs past the end repeat the first ones, so that loading them needs no mask.
    lines = matrix.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + outputs % OUTPUTS
    given = x + (own // REPEAT).to(tl.int64)[:, None] * INPUTS + inputs[None, :]
    weights = weight + lines[None, :] * INPUTS + inputs[:, None]
    y = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    up = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        inside = inputs < (TILE_INPUTS if INPUTS % TILE_INPUTS == 0 else INPUTS - start)
        tile = tl.load(given + start, mask=real[:, None] & inside[None, :], other=0.0)
        y = tl.dot(tile, tl.load(weights + start, mask=inside[:, None], other=0.0), y, input_precision="ieee")
        if GATED:
            others = tl.load(weights + OUTPUTS * INPUTS + start, mask=inside[:, None], other=0.0)
            up = tl.dot(tile, others, up, input_precision="ieee")

    if bias is not None:
        y += tl.load(bias + lines).to(tl.float32)[None, :]
        if GATED:
            up += tl.load(bias + OUTPUTS + lines).to(tl.float32)[None, :]
    if limit is not None:
        y = tl.minimum(y, limit)
        y *= sigmoid(alpha * y) * (tl.minimum(tl.maximum(up, -limit), limit) + 1)
    else:
        y = activated(y, ACTIVATION)
        if GATED:
            y *= up
    if cap is not None:
        y = tanh(y / cap) * cap
    places = result + own.to(tl.int64)[:, None] * OUTPUTS + outputs[None, :]
    present = real[:, None] & (outputs < OUTPUTS)[None, :]
    if ADD:
        y += tl.load(places, mask=present, other=0.0).to(tl.float32)
    tl.store(places, y, mask=present)


def tiles_for(rows: float, dtype: torch.dtype, invariant: bool) -> Tiles:
    """For this many rows to a matrix."""
    if dtype == torch.float32:
        return FLOAT32
    if rows <= FEW_ROWS.rows // 2 and not invariant:
        return FEW_ROWS
    return SOME_ROWS if rows <= SOME_ROWS.rows else MANY_ROWS


def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tiles: Tiles,
    *,
    rows: Rows = PLAIN,
    gated: bool = False,
    activation: Activation | Clamp | None = None,
    soft_cap: float | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """As `Backend.linear`. With `rows`, the weight and the bias are stacks."""
    count, matrices = len(x) * rows.repeat, len(weight) if weight.dim() == 3 else 1
    outputs, tile_outputs = weight.shape[-2] // (1 + gated), tiles.outputs // (1 + gated)
    result = x.new_empty(count, outputs) if add_to is None else add_to
    if rows.order is not None:  # however the rows are routed, each matrix has at most one tile that isn't full
        slots = min(count, count // tiles.rows + matrices)
    else:
        slots = triton.cdiv(count, tiles.rows) if rows.chosen is None else count
    assert x.is_contiguous() and result.is_contiguous()
    multiply_tiles[triton.cdiv(outputs, tile_outputs), slots](
        x,
        weight,
        bias,
        result,
        rows.chosen,
        rows.order,
        rows.spans,
        count,
        float(soft_cap) if soft_cap else None,
        *(map(float, activation) if isinstance(activation, Clamp) else (None, None)),
        REPEAT=rows.repeat,
        MATRICES=matrices,
        OUTPUTS=outputs,
        INPUTS=x.shape[1],
        GATED=gated,
        ACTIVATION=activation if isinstance(activation, str) else "none",
        ADD=add_to is not None,
        TILE_MATRICES=triton.next_power_of_2(matrices),
        TILE_ROWS=tiles.rows,
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=tiles.inputs,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return result


def invariant_linear(
    x: Tensor, matrix: CudaMatrix, activation: Activation | None, soft_cap: float | None, add_to: Tensor | None
) -> Tensor:
    bias, tiles = matrix.bias if matrix.biased else None, tiles_for(len(x), x.dtype, invariant=True)
    return product(
        x, matrix.weight, bias, tiles, gated=matrix.gated, activation=activation, soft_cap=soft_cap, add_to=add_to
    )
