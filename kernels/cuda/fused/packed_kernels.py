"""The product with packed weights, which stay packed until they are in registers.

A tile of the result is computed as [output, row]: Hopper takes only a product's left side from registers, and needs
64 lines on that side. No weight is rounded. Codes less their zero points are exact in 16 bits, and their scale
multiplies a float32 sum. FP4 codes are exact with their 8-bit scales too, so those may multiply either.
"""

import triton
import triton.language as tl

from kvferry.kernels.cuda.fused import fp8
from kvferry.kernels.cuda.fused.rows import own_rows


@triton.jit
def _widened(
    words: tl.tensor, zeros: tl.tensor, LANE: tl.constexpr, ELEMENT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """One lane of the words, less the zero points. The bits are placed in a float, since conversions are slow."""
    BITS: tl.constexpr = 4 if ELEMENT == "uint4" or ELEMENT == "e2m1" else 8
    BFLOAT: tl.constexpr = tl.bfloat16 == DTYPE and ELEMENT != "uint8"
    HALF: tl.constexpr = tl.bfloat16 if BFLOAT else tl.float16
    MANTISSA: tl.constexpr = 7 if BFLOAT else 10
    BIAS: tl.constexpr = 127 if BFLOAT else 15
    if ELEMENT == "uint4" or ELEMENT == "uint8":
        WHOLE: tl.constexpr = (BIAS + MANTISSA) << MANTISSA  # the power of two from which floats go up by 1
        codes = (words >> (LANE * BITS)) & ((1 << BITS) - 1)
        values = (codes | WHOLE).to(HALF, bitcast=True)
        if zeros is None:
            values -= 2.0**MANTISSA + 2 ** (BITS - 1)
        else:
            values -= (zeros.to(tl.uint16) | WHOLE).to(HALF, bitcast=True)
    else:
        # With its exponent in the low bits of the wider one, a code is its value times a power of two.
        SHIFT: tl.constexpr = MANTISSA - (1 if BITS == 4 else 3)
        MOVE: tl.constexpr = SHIFT - LANE * BITS
        magnitudes = (words << MOVE if MOVE >= 0 else words >> -MOVE) & (((1 << BITS - 1) - 1) << SHIFT)
        signs = (words << (16 - BITS - LANE * BITS)) & 0x8000
        values = (magnitudes | signs).to(HALF, bitcast=True) * 2.0 ** (BIAS - (1 if BITS == 4 else 7))
    return values.to(DTYPE)


@triton.jit
def _scales(places: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    stored = tl.load(places)
    if SCALE == "e8m0":
        stored = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif SCALE == "e4m3":
        stored = fp8.widened(stored.to(tl.int8, bitcast=True), False) * fp8.SHRINK
    return stored.to(tl.float32)


@triton.jit(do_not_specialize=["count", "share"])
def multiply_packed(
    x: tl.tensor,
    x_scales: tl.tensor,  # for each row, if `x` is FP8
    codes: tl.tensor,  # uint16 or FP8: [matrix, tile, output, word]
    scales: tl.tensor,  # [matrix, output, group]
    zeros: tl.tensor,  # or None
    row_scales: tl.tensor,  # or None
    bias: tl.tensor,
    result: tl.tensor,  # [part, row, output]
    chosen: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,  # rows
    share: tl.tensor,  # tiles of columns in each part
    REPEAT: tl.constexpr,
    MATRICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,  # of `x`
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    IN_WEIGHTS: tl.constexpr,  # the scales multiply the codes, and not the sums
    LANES: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    ADD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    # Programs that run at the same time share rows and weights, which then come from the L2 cache.
    slot, column = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    matrix, own, real = own_rows(slot, chosen, order, spans, count, MATRICES, TILE_ROWS)
    if real == 0:
        return
    TILES: tl.constexpr = triton.cdiv(COLUMNS, TILE_COLUMNS)
    WORDS: tl.constexpr = TILE_COLUMNS // LANES
    IN_SUMS: tl.constexpr = GROUP > 0 and not IN_WEIGHTS
    part, members = tl.program_id(2), tl.arange(0, SPAN)
    outputs = column * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    # Outputs past the end repeat the first ones, so that loading them needs no mask.
    lines = matrix * OUTPUTS + outputs % OUTPUTS
    weights = codes + (matrix * (TILES * OUTPUTS) + outputs % OUTPUTS) * WORDS + members[None, :]
    given = x + (own // REPEAT).to(tl.int64)[None, :] * COLUMNS + members[:, None]

    y = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for tile in range(part * share, tl.minimum((part + 1) * share, TILES)):
        for piece in tl.static_range(TILE_COLUMNS // SPAN):
            start = tile * TILE_COLUMNS + piece * SPAN
            if piece % LANES == 0:
                words = tl.load(weights + tl.cast(tile, tl.int64) * (OUTPUTS * WORDS) + piece // LANES * SPAN)
            if piece * SPAN % STEP == 0:
                groups = lines * GROUPS + (tl.minimum(start // GROUP, GROUPS - 1) if GROUP > 0 else 0)
                zero = None if zeros is None else tl.load(zeros + groups)
                if GROUP > 0:
                    scale = _scales(scales + groups, SCALE)
                total = tl.zeros_like(y) if IN_SUMS else y
            if COLUMNS % TILE_COLUMNS == 0:
                inputs = tl.load(given + start)
            else:
                inputs = tl.load(given + start, mask=(start + members < COLUMNS)[:, None], other=0.0)
            values = words if LANES == 1 else _widened(words, zero, piece % LANES, ELEMENT, inputs.dtype)
            if IN_WEIGHTS:
                values *= scale.to(inputs.dtype)
            total = tl.dot(values, inputs, total, input_precision="ieee")
            if (piece + 1) * SPAN % STEP == 0:
                y = y + total * scale if IN_SUMS else total

    if GROUP == 0:
        y *= tl.load(scales + lines)
    if row_scales is not None:
        y *= tl.load(row_scales + lines)
    if x_scales is not None:
        y *= tl.load(x_scales + own // REPEAT)[None, :]
    y += tl.load(bias + lines, mask=part == 0, other=0.0).to(tl.float32)
    places = result + (part * count + own).to(tl.int64)[None, :] * OUTPUTS + outputs
    present = (tl.arange(0, TILE_ROWS) < real)[None, :] & (outputs < OUTPUTS)
    if ADD:
        y += tl.load(places, mask=present, other=0.0).to(tl.float32)
    tl.store(places, y, mask=present)


@triton.jit(do_not_specialize=["count"])
def sum_parts(
    parts: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    TILE_PARTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    numbers, inside = tl.arange(0, TILE_PARTS)[:, None], columns < WIDTH
    places = parts + (numbers * tl.num_programs(0) + row) * WIDTH + columns[None, :]
    total = tl.sum(tl.load(places, mask=(numbers < count) & inside[None, :], other=0.0), 0)
    if ADD:
        total += tl.load(result + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(result + row * WIDTH + columns, total, mask=inside)


@triton.jit
def round_to_fp8(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Each row gets a scale of its own, so none overflows and none depends on its batch."""
    row, members = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    largest = tl.zeros([TILE], tl.int32)
    for start in tl.static_range(0, WIDTH, TILE):
        values = tl.load(x + row * WIDTH + start + members, mask=start + members < WIDTH, other=0.0)
        largest = tl.maximum(largest, fp8.magnitudes(values.to(tl.float32)))
    scale = fp8.scale_for(tl.max(largest, 0))
    tl.store(scales + row, scale)
    for start in tl.static_range(0, PADDED, TILE):
        values = tl.load(x + row * WIDTH + start + members, mask=start + members < WIDTH, other=0.0)
        narrowed = fp8.narrowed(values.to(tl.float32), scale)
        tl.store(codes + row * PADDED + start + members, narrowed, mask=start + members < PADDED)


@triton.jit
def gather_columns(
    x: tl.tensor,
    order: tl.tensor,  # [matrix, column]
    chosen: tl.tensor,  # or None
    result: tl.tensor,
    REPEAT: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if chosen is not None:
        order += tl.load(chosen + row) * COLUMNS
    inputs = tl.load(order + columns, mask=columns < COLUMNS, other=0)
    tl.store(result + row * COLUMNS + columns, tl.load(x + row // REPEAT * INPUTS + inputs), mask=columns < COLUMNS)
