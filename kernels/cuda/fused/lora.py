"""LoRA for a batch that mixes adapters: the rows are grouped by slot, shrunk to their rank, and expanded.

Slots, ranks and scales are read on the device, so one graph serves any adapters, and a row costs only its own rank.
The order of a row's sums depends on its adapter and the matrix's shape alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry.kernels.cuda.adapters import CudaAdapters
from kvferry.kernels.cuda.fused.rows import Rows, grouped, own_rows
from kvferry.kernels.cuda.staging import Staged

TILE_ROWS = 16
# A decode step has few tiles of rows, so several programs share the inputs. `expand` adds up their parts.
PART_INPUTS, MOST_PARTS = 1024, 8


@triton.jit
def shrink(
    x: tl.tensor,
    a: tl.tensor,  # [slot, segment, rank, input]
    ranks: tl.tensor,
    low: tl.tensor,  # float32 [row, segment, part, rank]
    order: tl.tensor,
    spans: tl.tensor,
    SLOTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANK: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    part, segment, first = tl.program_id(1), tl.program_id(2) % SEGMENTS, tl.program_id(2) // SEGMENTS * TILE_RANK
    slot, own, count = own_rows(tl.program_id(0), None, order, spans, None, SLOTS, TILE_ROWS)
    rank = tl.load(ranks + slot * SEGMENTS + segment)
    if (count == 0) | (first >= rank):
        return
    SHARE: tl.constexpr = triton.cdiv(INPUTS, PARTS * TILE_INPUTS) * TILE_INPUTS
    lines, rows = first + tl.arange(0, TILE_RANK), own.to(tl.int64)[:, None]
    weights = a + ((slot * SEGMENTS + segment) * MAX_RANK + lines)[None, :] * INPUTS
    total = tl.zeros([TILE_ROWS, TILE_RANK], tl.float32)
    for start in range(0, SHARE, TILE_INPUTS):
        inputs = part * SHARE + start + tl.arange(0, TILE_INPUTS)
        given = tl.load(x + rows * INPUTS + inputs[None, :], mask=(inputs < INPUTS)[None, :], other=0.0)
        factors = tl.load(weights + inputs[:, None], mask=(inputs < INPUTS)[:, None] & (lines < rank), other=0.0)
        total = tl.dot(given, factors, total, input_precision="ieee")
    places = low + ((rows * SEGMENTS + segment) * PARTS + part) * MAX_RANK + lines[None, :]
    tl.store(places, total, mask=(tl.arange(0, TILE_ROWS) < count)[:, None] & (lines < rank))


@triton.jit
def expand(
    low: tl.tensor,
    b: tl.tensor,  # [slot, rank, output]
    ranks: tl.tensor,
    scales: tl.tensor,
    bounds: tl.tensor,  # of the segments, in UNITs
    result: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    SLOTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    UNIT: tl.constexpr,
    PARTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_RANK: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    segment = tl.program_id(2)
    first, end = (
        tl.load(bounds + segment) * UNIT + tl.program_id(1) * TILE_OUTPUTS,
        tl.load(bounds + segment + 1) * UNIT,
    )
    slot, own, count = own_rows(tl.program_id(0), None, order, spans, None, SLOTS, TILE_ROWS)
    rank = tl.load(ranks + slot * SEGMENTS + segment)
    if (count == 0) | (first >= end) | (rank == 0):
        return
    outputs, rows = first + tl.arange(0, TILE_OUTPUTS)[None, :], own.to(tl.int64)[:, None]
    real, total = (tl.arange(0, TILE_ROWS) < count)[:, None], tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for start in range(0, rank, TILE_RANK):
        lines = start + tl.arange(0, TILE_RANK)
        parts = low + (rows * SEGMENTS + segment) * (PARTS * MAX_RANK) + lines[None, :]
        inner = tl.zeros([TILE_ROWS, TILE_RANK], tl.float32)
        for part in tl.static_range(PARTS):
            inner += tl.load(parts + part * MAX_RANK, mask=real & (lines < rank), other=0.0)
        weights = b + (slot * MAX_RANK + lines)[:, None] * OUTPUTS + outputs
        factors = tl.load(weights, mask=(lines < rank)[:, None] & (outputs < end), other=0.0)
        total = tl.dot(inner.to(factors.dtype), factors, total, input_precision="ieee")
    places, present = result + rows * OUTPUTS + outputs, real & (outputs < end)
    total *= tl.load(scales + slot * SEGMENTS + segment)
    tl.store(places, total + tl.load(places, mask=present, other=0.0).to(tl.float32), mask=present)


def add_updates(product: Tensor, x: Tensor, adapters: CudaAdapters, step: Staged) -> Tensor:
    """As the reference's. Only the last kernel writes to `product`."""
    slots, max_rank, segments, inputs = adapters.shape
    rows: Rows = step.derived(("adapters", slots), lambda: grouped(step.adapter_slots[step.sequence_of_row], slots))
    tiles, parts = rows.tiles(len(x), TILE_ROWS), min(MOST_PARTS, triton.cdiv(inputs, PART_INPUTS))
    sizes = {"SLOTS": slots, "SEGMENTS": len(segments), "MAX_RANK": max_rank, "PARTS": parts, "TILE_ROWS": TILE_ROWS}
    tile_rank, tile_columns = 16 if max_rank <= 16 else 32, 512 // x.itemsize
    low = x.new_empty(len(x), len(segments), parts, max_rank, dtype=torch.float32)
    assert x.is_contiguous() and product.is_contiguous()
    shrink[tiles, parts, len(segments) * triton.cdiv(max_rank, tile_rank)](
        *(x, adapters.a, adapters.ranks, low, rows.order, rows.spans),
        **sizes,
        INPUTS=inputs,
        TILE_RANK=tile_rank,
        TILE_INPUTS=tile_columns // 2,
    )
    expand[tiles, triton.cdiv(max(segments), tile_columns), len(segments)](
        *(low, adapters.b, adapters.ranks, adapters.scales, adapters.bounds, product, rows.order, rows.spans),
        **sizes,
        OUTPUTS=sum(segments),
        UNIT=adapters.unit,
        TILE_RANK=tile_rank,
        TILE_OUTPUTS=tile_columns,
        num_stages=1,  # most ranks take one round
    )
    return product
