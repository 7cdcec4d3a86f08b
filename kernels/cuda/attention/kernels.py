"""Our own paged attention, in Triton.

A program takes one KV head of one sequence. Its tile's rows are (token, query head) pairs, so the heads that share
a KV head share each read. Prefill cuts the rows into tiles. Decode has one tile, so it cuts the keys into parts
instead, and a second kernel merges their results.

A program learns its piece from its place in the grid, or from a work list (see work_list.py).
What changes from batch to batch is never specialised on, so no request waits for the compiler.
"""

import math

import triton
import triton.language as tl

from kvferry.kernels.cuda.fused import fp8
from kvferry.kernels.cuda.fused.kernels import head_place, tanh

LOG2_E = tl.constexpr(1 / math.log(2))


@triton.jit
def _scales(places: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """[1, key], for what `fp8.widened` gives."""
    scales = tl.load(places) if wanted is None else tl.load(places, mask=wanted, other=0.0)
    return scales[None, :] * fp8.SHRINK


@triton.jit
def _add_keys(
    sums: tl.tuple,  # each row's largest score, sum of weights and weighted values
    tile: tl.tensor,
    positions: tl.tensor,
    seen: tl.tensor,  # the keys' positions
    wanted: tl.tensor,  # which of them to load. None if every row sees every one.
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    CAPPED: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tuple:
    """One tile of keys joins the running softmax."""
    peak, mass, total = sums
    dims = tl.arange(0, tile.shape[1])
    if wanted is None:
        page = tl.load(table + seen // PAGE)
        present = (dims < DIM)[None, :]
    else:
        page = tl.load(table + seen // PAGE, mask=wanted, other=0)
        present = wanted[:, None] & (dims < DIM)[None, :]
    heads, scale_places = head_place(page, seen, kv_head, KV_HEADS, DIM, PAGE, key_scales is not None)
    places = heads[:, None] + dims[None, :]
    tile_keys = tl.load(keys + places, mask=present, other=0)
    if key_scales is not None:
        tile_keys = fp8.widened(tile_keys, NATIVE)
        scale *= _scales(key_scales + scale_places, wanted)
    # "ieee" matters to float32 alone, which would be rounded to 10 bits.
    scores = tl.dot(tile, tl.trans(tile_keys.to(tile.dtype)), input_precision="ieee") * scale
    if CAPPED:
        scores = tanh(scores) * cap
    if wanted is not None:
        ages = positions[:, None] - seen[None, :]
        scores = tl.where((ages >= 0) & (ages < window), scores, -float("inf"))

    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    mass = mass * shrink + tl.sum(weights, 1)
    tile_values = tl.load(values + places, mask=present, other=0)
    if value_scales is not None:
        tile_values = fp8.widened(tile_values, NATIVE)
        weights *= _scales(value_scales + scale_places, wanted)
    total = tl.dot(weights.to(tile.dtype), tile_values.to(tile.dtype), total * shrink[:, None], input_precision="ieee")
    return new_peak, mass, total


@triton.jit(do_not_specialize=["window"])
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,  # None unless the cache is FP8
    value_scales: tl.tensor,
    result: tl.tensor,  # like the queries
    parts: tl.tensor,  # None, or float32: [row, head, part, dim], or with a work list [item, kv_head, pair, dim]
    masses: tl.tensor,  # like `parts` without dim: log2 of the sum of each part's weights
    work: tl.tensor,  # or None
    sinks: tl.tensor,  # or None
    starts: tl.tensor,
    lengths: tl.tensor,
    pages: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,  # of the scores, into powers of 2; or with a cap, into the tanh
    cap: tl.tensor,  # in powers of 2
    KV_HEADS: tl.constexpr,
    SHARE: tl.constexpr,  # query heads to a KV head
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    CAPPED: tl.constexpr,
    NATIVE: tl.constexpr,  # the card converts FP8
    KEYS: tl.constexpr,  # how they are tiled: "masked", "whole" or "aligned"
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """With "whole", the tiles of keys that every row sees in full skip the mask.

    With "aligned", tiles start at multiples of their size, so that a row's sums don't depend on the rows beside it.
    """
    if work is None:
        piece, kv_head, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
        pieces = tl.num_programs(0)
    else:
        item, kv_head = work + tl.program_id(0) // KV_HEADS * 3, tl.program_id(0) % KV_HEADS
        sequence, piece, pieces = tl.load(item), tl.load(item + 1), tl.load(item + 2)
        if pieces == 0:
            return
    first_row = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - first_row
    length = tl.load(lengths + sequence)
    first_pair = piece * TILE_ROWS if parts is None else 0
    if first_pair < count * SHARE:
        pairs = first_pair + tl.arange(0, TILE_ROWS)
        real = pairs < count * SHARE
        positions = length - count + pairs // SHARE
        heads = (first_row + pairs // SHARE).to(tl.int64) * (KV_HEADS * SHARE) + kv_head * SHARE + pairs % SHARE
        dims = tl.arange(0, TILE_DIM)
        in_tile = real[:, None] & (dims < DIM)[None, :]
        tile = tl.load(queries + heads[:, None] * DIM + dims[None, :], mask=in_tile, other=0.0)

        # From the first key that any row sees: the blocks before it may be gone.
        first_position = length - count + first_pair // SHARE
        begin = tl.maximum(first_position - window + 1, 0)
        end = tl.minimum(length - count + (first_pair + TILE_ROWS - 1) // SHARE + 1, length)
        if parts is not None:
            each = tl.cdiv(end - begin, pieces * TILE_KEYS) * TILE_KEYS
            begin += piece * each
            end = tl.minimum(begin + each, end)

        peak = tl.full([TILE_ROWS], -1e30, tl.float32)  # finite, for a row that has seen no key yet
        mass = tl.zeros([TILE_ROWS], tl.float32)
        if sinks is not None:  # noqa: SIM102
            if parts is None or piece == 0:  # a sink is one more key, whose value is zero
                peak = tl.load(sinks + kv_head * SHARE + pairs % SHARE) * LOG2_E
                mass += 1.0
        sums = peak, mass, tl.zeros([TILE_ROWS, TILE_DIM], tl.float32)
        cache = keys, values, key_scales, value_scales, pages + sequence * table_width, kv_head, window, scale, cap

        if KEYS == "whole":
            # The last row's window opens last, and the first row's keys end first.
            whole_begin = begin + tl.cdiv(tl.maximum(end - window - begin, 0), TILE_KEYS) * TILE_KEYS
            whole_keys = tl.maximum(first_position + 1 - whole_begin, 0) // TILE_KEYS * TILE_KEYS
            for start in range(whole_begin, whole_begin + whole_keys, TILE_KEYS):
                seen = start + tl.arange(0, TILE_KEYS)
                sums = _add_keys(sums, tile, positions, seen, None, *cache, KV_HEADS, DIM, PAGE, CAPPED, NATIVE)
            for start in range(begin, end - whole_keys, TILE_KEYS):
                seen = start + tl.where(start < whole_begin, 0, whole_keys) + tl.arange(0, TILE_KEYS)
                sums = _add_keys(sums, tile, positions, seen, seen < end, *cache, KV_HEADS, DIM, PAGE, CAPPED, NATIVE)
        elif KEYS == "aligned":
            for start in range(begin // TILE_KEYS * TILE_KEYS, end, TILE_KEYS):
                seen = start + tl.arange(0, TILE_KEYS)
                wanted = (seen >= begin) & (seen < end)
                sums = _add_keys(sums, tile, positions, seen, wanted, *cache, KV_HEADS, DIM, PAGE, CAPPED, NATIVE)
        else:
            for start in range(begin, end, TILE_KEYS):
                seen = start + tl.arange(0, TILE_KEYS)
                sums = _add_keys(sums, tile, positions, seen, seen < end, *cache, KV_HEADS, DIM, PAGE, CAPPED, NATIVE)

        peak, mass, total = sums
        mass = tl.maximum(mass, 1e-30)  # an empty part
        if parts is None or (work is not None and pieces == 1):
            tl.store(result + heads[:, None] * DIM + dims[None, :], total / mass[:, None], mask=in_tile)
        else:
            own = heads * pieces + piece if work is None else tl.program_id(0).to(tl.int64) * TILE_ROWS + pairs
            tl.store(masses + own, peak + tl.log2(mass), mask=real)
            tl.store(parts + own[:, None] * DIM + dims[None, :], total / mass[:, None], mask=in_tile)


@triton.jit
def _merge_head(
    parts: tl.tensor,
    masses: tl.tensor,
    own: tl.tensor,  # where the head's parts lie
    real: tl.tensor,
    head: tl.tensor,  # where its result goes
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    dims = tl.arange(0, TILE_DIM)
    logs = tl.load(masses + own, mask=real, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    present = real[:, None] & (dims < DIM)[None, :]
    each = tl.load(parts + own[:, None] * DIM + dims[None, :], mask=present, other=0.0)
    tl.store(head + dims, tl.sum(each * weights[:, None], 0) / tl.sum(weights, 0), mask=dims < DIM)


@triton.jit(do_not_specialize=["count"])
def merge(
    parts: tl.tensor,
    masses: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    TILE_PARTS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    head, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_PARTS)
    _merge_head(parts, masses, head * count + numbers, numbers < count, result + head * DIM, DIM, TILE_DIM)


@triton.jit
def merge_listed(
    parts: tl.tensor,
    masses: tl.tensor,
    result: tl.tensor,
    work: tl.tensor,
    starts: tl.tensor,
    KV_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_PARTS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """The programs that computed a sequence's parts share out its pairs."""
    number, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    item = work + number * 3
    sequence, piece, pieces = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    if pieces > 1:
        first_row = tl.load(starts + sequence)
        count = tl.load(starts + sequence + 1) - first_row
        numbers = tl.arange(0, TILE_PARTS)
        tiles = ((number - piece + numbers) * KV_HEADS + kv_head) * TILE_ROWS
        for pair in range(piece, count * SHARE, pieces):
            head = (first_row + pair // SHARE).to(tl.int64) * (KV_HEADS * SHARE) + kv_head * SHARE + pair % SHARE
            _merge_head(parts, masses, tiles + pair, numbers < pieces, result + head * DIM, DIM, TILE_DIM)
