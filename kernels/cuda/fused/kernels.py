"""Norm, activation, products, rotary with the cache write, and sampling. They compute in float32 whatever they load."""

import triton
import triton.language as tl

from kvferry.kernels.cuda.fused import fp8
from kvferry.kernels.operands import NOISE_MIX

(SHIFT_1, TIMES_1), (SHIFT_2, TIMES_2), (SHIFT_3, _) = (map(tl.constexpr, step) for step in NOISE_MIX)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Not libdevice's, which the interpreter lacks. It is off by about 1e-7."""
    return 1 - 2 / (1 + tl.exp(2 * tl.minimum(x, 40.0)))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tanh(0.5 * x)


@triton.jit
def _normed(
    row: tl.tensor,  # zero past its width
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, row.shape[0])
    inside = columns < WIDTH
    if CENTERED:
        row = tl.where(inside, row - tl.sum(row, 0) / WIDTH, 0.0)
    row *= tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps) * tl.load(weight + columns, mask=inside, other=0.0)
    if bias is not None:
        row += tl.load(bias + columns, mask=inside, other=0.0)
    return row


@triton.jit
def norm(
    x: tl.tensor,
    result: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + places, mask=inside, other=0.0).to(tl.float32)
    row = _normed(row, weight, bias, eps, WIDTH, CENTERED)
    if ADD:
        row += tl.load(result + places, mask=inside, other=0.0).to(tl.float32)
    tl.store(result + places, row, mask=inside)


@triton.jit
def add_and_norm(
    x: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    weight: tl.tensor,  # of a norm before the sum, or None
    bias: tl.tensor,
    eps: tl.tensor,
    next_weight: tl.tensor,
    next_bias: tl.tensor,
    next_eps: tl.tensor,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
    NEXT_CENTERED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + places, mask=inside, other=0.0).to(tl.float32)
    if weight is not None:
        row = _normed(row, weight, bias, eps, WIDTH, CENTERED)
    row += tl.load(residual + places, mask=inside, other=0.0).to(tl.float32)
    stored = row.to(residual.dtype.element_ty)
    tl.store(residual + places, stored, mask=inside)
    row = _normed(stored.to(tl.float32), next_weight, next_bias, next_eps, WIDTH, NEXT_CENTERED)
    tl.store(result + places, row, mask=inside)


@triton.jit
def activated(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        y *= sigmoid(y)
    elif ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        y *= 0.5 + 0.5 * tanh(0.7978845608028654 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == "relu":
        y = tl.maximum(y, 0.0)
    else:
        tl.static_assert(ACTIVATION == "none")
    return y


@triton.jit
def gate(y: tl.tensor, up: tl.tensor, limit: tl.tensor, alpha: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The activation of `y`, times any `up`. With a limit, it is a `Clamp`."""
    if limit is not None:
        y = tl.minimum(y, limit)
        y *= sigmoid(alpha * y) * (tl.minimum(tl.maximum(up, -limit), limit) + 1)
    else:
        y = activated(y, ACTIVATION)
        if up is not None:
            y *= up
    return y


@triton.jit
def activate(
    parts: tl.tensor,
    result: tl.tensor,
    cap: tl.tensor,  # or None
    limit: tl.tensor,  # or None
    alpha: tl.tensor,
    WIDTH: tl.constexpr,  # of the result
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, given = columns < WIDTH, parts + row * (2 * WIDTH if GATED else WIDTH) + columns
    up = tl.load(given + WIDTH, mask=inside, other=0.0).to(tl.float32) if GATED else None
    y = gate(tl.load(given, mask=inside, other=0.0).to(tl.float32), up, limit, alpha, ACTIVATION)
    if cap is not None:
        y = tanh(y / cap) * cap
    tl.store(result + row * WIDTH + columns, y, mask=inside)


@triton.jit
def multiply(
    x: tl.tensor,
    by: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    BY_WIDTH: tl.constexpr,  # 0 for a number
    SIGMOID: tl.constexpr,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    places, inside = row * WIDTH + columns, columns < WIDTH
    if BY_WIDTH == 0:
        factor = by
    elif BY_WIDTH == 1:
        factor = tl.load(by + row).to(tl.float32)
    else:
        factor = tl.load(by + places, mask=inside, other=0.0).to(tl.float32)
    if SIGMOID:
        factor = sigmoid(factor)
    y = tl.load(x + places, mask=inside, other=0.0).to(tl.float32) * factor
    if ADD:
        y += tl.load(result + places, mask=inside, other=0.0).to(tl.float32)
    tl.store(result + places, y, mask=inside)


@triton.jit
def _turned(
    heads: tl.tensor,  # [head, 1], where each begins
    present: tl.tensor,
    weight: tl.tensor,  # or None
    eps: tl.tensor,
    rotary: tl.tensor,  # or None
    position: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> tl.tensor:
    """Normed, then rotated. A channel turns with the one `PAIRS` away, and those past twice that don't turn."""
    dims = tl.arange(0, TILE_DIM)[None, :]
    others = (dims + PAIRS) % (2 * PAIRS)
    own = tl.load(heads + dims, mask=present, other=0.0).to(tl.float32)
    other = tl.load(heads + others, mask=present, other=0.0).to(tl.float32)
    if weight is not None:
        shrink = tl.rsqrt(tl.sum(own * own, 1) / DIM + eps)[:, None]
        own *= shrink * tl.load(weight + dims % DIM)
        other *= shrink * tl.load(weight + others)
    if rotary is not None:
        angles = rotary + position * (2 * PAIRS) + dims % PAIRS
        sines = tl.load(angles + PAIRS)
        turned = own * tl.load(angles) + other * tl.where(dims < PAIRS, -sines, sines)
        own = turned if 2 * PAIRS == DIM else tl.where(dims < 2 * PAIRS, turned, own)
    return own


@triton.jit
def head_place(
    page: tl.tensor,
    position: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    SCALED: tl.constexpr,
) -> tl.tuple:
    """Where a token's head begins among a layer's keys or values, and in an `Fp8Store` where its scale is."""
    if SCALED:
        SIZE: tl.constexpr = PAGE * KV_HEADS * (DIM + 4)
        head = position % PAGE * KV_HEADS + kv_head
        places = page.to(tl.int64) * SIZE + head * DIM, page.to(tl.int64) * (SIZE // 4) + head
    else:  # one offset in 64 bits takes fewer registers
        head = (page.to(tl.int64) * PAGE + position % PAGE) * KV_HEADS + kv_head
        places = head * DIM, head
    return places


@triton.jit
def _store_head(places: tl.tensor, head: tl.tensor, inside: tl.tensor, scales: tl.tensor, place: tl.tensor) -> None:
    if scales is not None:
        scale = fp8.scale_for(tl.max(tl.where(inside, fp8.magnitudes(head), 0)))
        tl.store(scales + place, scale)
        head = fp8.narrowed(head, scale)
    tl.store(places, head, mask=inside)


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,  # None if the layer projects only queries
    values: tl.tensor,
    key_scales: tl.tensor,  # None unless the cache is FP8
    value_scales: tl.tensor,
    positions: tl.tensor,
    sequence_of_row: tl.tensor,
    pages: tl.tensor,
    table_width: tl.tensor,
    rotary: tl.tensor,
    query_weight: tl.tensor,
    query_eps: tl.tensor,
    key_weight: tl.tensor,
    key_eps: tl.tensor,
    value_weight: tl.tensor,
    value_eps: tl.tensor,
    KV_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE: tl.constexpr,
    TILE_SHARE: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """A program takes one row's KV head, and the query heads that share it."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + row)
    given = qkv + row * (KV_HEADS * (SHARE if keys is None else SHARE + 2) * DIM)
    members, dims = tl.arange(0, TILE_SHARE)[:, None], tl.arange(0, TILE_DIM)[None, :]

    heads, present = (kv_head * SHARE + members) * DIM, (members < SHARE) & (dims < DIM)
    turned = _turned(given + heads, present, query_weight, query_eps, rotary, position, DIM, PAIRS, TILE_DIM)
    tl.store(queries + row * (KV_HEADS * SHARE * DIM) + heads + dims, turned, mask=present)

    if keys is not None:
        page = tl.load(pages + tl.load(sequence_of_row + row) * table_width + position // PAGE)
        place, scale_place = head_place(page, position, kv_head, KV_HEADS, DIM, PAGE, key_scales is not None)
        key, inside = given + (KV_HEADS * SHARE + kv_head) * DIM + tl.zeros([1, 1], tl.int32), dims < DIM
        turned_key = _turned(key, inside, key_weight, key_eps, rotary, position, DIM, PAIRS, TILE_DIM)
        _store_head(keys + place + dims, turned_key, inside, key_scales, scale_place)
        value = _turned(key + KV_HEADS * DIM, inside, value_weight, value_eps, None, position, DIM, PAIRS, TILE_DIM)
        _store_head(values + place + dims, value, inside, value_scales, scale_place)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> SHIFT_1)) * TIMES_1
    bits = (bits ^ (bits >> SHIFT_2)) * TIMES_2
    return bits ^ (bits >> SHIFT_3)


@triton.jit
def with_noise(scores: tl.tensor, ids: tl.tensor, key: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would round u away.
    wait = tl.where(u < 2.0**-5, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u))
    return (scores - peak) / temperature - tl.log(wait)


@triton.jit
def sample(
    logits: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    best_scores: tl.tensor,  # [draw, tile]
    best_ids: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The winner of one draw within one tile of the vocabulary."""
    draw, tile = tl.program_id(0), tl.program_id(1)
    ids = tile * TILE + tl.arange(0, TILE)
    scores = tl.load(logits + tl.load(rows + draw) * VOCABULARY + ids, mask=ids < VOCABULARY, other=-float("inf"))
    temperature = tl.load(temperatures + draw)
    if temperature > 0:
        noisy = with_noise(scores, ids, tl.load(keys + draw), tl.load(peaks + draw), temperature)
        scores = tl.where(scores < tl.load(floors + draw), -float("inf"), noisy)
    best, place = tl.max(scores, 0), draw * tl.num_programs(1) + tile
    tl.store(best_scores + place, best)
    # The lowest id among equals, and a valid one even among NaNs.
    tl.store(best_ids + place, tl.min(tl.where(scores == best, ids, VOCABULARY - 1), 0))
