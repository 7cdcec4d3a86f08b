"""Our own matrix product, for routed experts and for batch invariance.

Each output is one sum over the inputs, in their order. No sum is split between programs, as cuBLAS does for few rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry.kernels.cuda.fused.kernels import gate
from kvferry.kernels.cuda.fused.rows import PLAIN, Rows, own_rows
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
    limit: tl.tensor,  # of the clamped activation, or None
    alpha: tl.tensor,
    REPEAT: tl.constexpr,
    MATRICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    # Programs that run at the same time share rows and weights, which then come from the L2 cache.
    slot, column = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    matrix, own, count = own_rows(slot, chosen, order, spans, rows, MATRICES, TILE_ROWS)
    if count == 0:
        return
    real = tl.arange(0, TILE_ROWS) < count

    outputs, inputs = column * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS), tl.arange(0, TILE_INPUTS)
    # Outputs past the end repeat the first ones, so that loading them needs no mask.
    lines = matrix * (2 * OUTPUTS if GATED else OUTPUTS) + outputs % OUTPUTS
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
    y = gate(y, up if GATED else None, limit, alpha, ACTIVATION)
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
    add_to: Tensor | None = None,
) -> Tensor:
    """As `Backend.linear`. With `rows`, the weight and the bias are stacks."""
    count, matrices = len(x) * rows.repeat, len(weight) if weight.dim() == 3 else 1
    outputs, tile_outputs = weight.shape[-2] // (1 + gated), tiles.outputs // (1 + gated)
    result = x.new_empty(count, outputs) if add_to is None else add_to
    assert x.is_contiguous() and result.is_contiguous()
    multiply_tiles[triton.cdiv(outputs, tile_outputs), rows.tiles(count, tiles.rows)](
        x,
        weight,
        bias,
        result,
        rows.chosen,
        rows.order,
        rows.spans,
        count,
        *(map(float, activation) if isinstance(activation, Clamp) else (None, None)),
        REPEAT=rows.repeat,
        MATRICES=matrices,
        OUTPUTS=outputs,
        INPUTS=x.shape[1],
        GATED=gated,
        ACTIVATION=activation if isinstance(activation, str) else "none",
        ADD=add_to is not None,
        TILE_ROWS=tiles.rows,
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=tiles.inputs,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    return result


def invariant_product(x: Tensor, matrix: CudaMatrix, add_to: Tensor | None) -> Tensor:
    """With a gate's outputs first."""
    tiles = tiles_for(len(x), x.dtype, invariant=True)
    return product(x, matrix.weight, matrix.bias if matrix.biased else None, tiles, add_to=add_to)
