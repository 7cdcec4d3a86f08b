"""The gated delta net: the convolution, the recurrence, and the gated norm.

The recurrence goes token by token in prefill too. So any row can store its state, and chunks don't show in the bits.

A target may be its sequence's source. The rows of the convolution run side by side, so the first kernel only reads
the stored inputs and puts a copy aside, and the last kernel writes the new ones.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry.kernels import operands
from kvferry.kernels.contract import StateStore
from kvferry.kernels.cuda.fused.kernels import activated
from kvferry.kernels.cuda.staging import Staged
from kvferry.kernels.operands import DeltaLayer

L2_EPS = tl.constexpr(operands.L2_EPS)
STATE_TILE = 2048  # numbers of a state that one warp keeps in its registers


@triton.jit
def _channels(
    head: tl.tensor, PART: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUES: tl.constexpr
) -> tl.tuple:
    """A key head's q, k or v: its columns in a row, its places in a stored token, and which of them are real."""
    WIDTH: tl.constexpr = VALUES if PART == 2 else KEY_DIM
    own = tl.arange(0, triton.next_power_of_2(WIDTH))
    return PART * KEY_HEADS * KEY_DIM + head * WIDTH + own, PART * KEY_DIM + own, own < WIDTH


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # log(1 + small), by its series where 1 + small would round it away.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(x, 0.0) + tl.where(small < 2.0**-5, series, tl.log(1 + small))


@triton.jit
def convolve(
    projected: tl.tensor,
    mixed: tl.tensor,  # float32 [row, q|k|v]
    gates: tl.tensor,  # float32 [row, value_head, decay|strength]
    pasts: tl.tensor,  # float32 [sequence, key_head, token, q|k|v], the copy of each source's inputs
    states: tl.tensor,  # this layer's, in slot 0
    taps: tl.tensor,
    decay_rate: tl.tensor,
    decay_bias: tl.tensor,
    sequence_of_row: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    SLOT: tl.constexpr,  # numbers in a slot
    HEAD: tl.constexpr,  # numbers in a key head's state
    KEY_HEADS: tl.constexpr,
    SHARE: tl.constexpr,  # value heads to a key head
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PAST: tl.constexpr,  # tokens that the convolution sees, beside the row's own
) -> None:
    """A program takes one row's key head, and the value heads that it serves."""
    TOKEN: tl.constexpr = 2 * KEY_DIM + SHARE * VALUE_DIM
    GATES: tl.constexpr = KEY_HEADS * (TOKEN + SHARE * VALUE_DIM)
    WIDTH: tl.constexpr = GATES + 2 * KEY_HEADS * SHARE
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence = tl.load(sequence_of_row + row)
    step, source = row - tl.load(starts + sequence), tl.load(sources + sequence)
    stored = states + source.to(tl.int64) * SLOT + head * HEAD
    copy = pasts + (sequence.to(tl.int64) * KEY_HEADS + head) * (PAST * TOKEN)

    for part in tl.static_range(3):
        columns, places, real = _channels(head, part, KEY_HEADS, KEY_DIM, SHARE * VALUE_DIM)
        total = tl.zeros(columns.shape, tl.float32)
        for tap in tl.static_range(PAST + 1):
            is_new = step + tap >= PAST
            new = tl.load(projected + (row + tap - PAST) * WIDTH + columns, mask=real & is_new, other=0.0)
            old = tl.load(stored + (step + tap) * TOKEN + places, mask=real & ~is_new & (source >= 0), other=0.0)
            if tap < PAST:
                tl.store(copy + tap * TOKEN + places, old, mask=real & (step == 0))
            weights = tl.load(taps + tap * (KEY_HEADS * TOKEN) + columns, mask=real, other=0.0)
            total += tl.where(is_new, new.to(tl.float32), old) * weights
        total = activated(total, "silu")
        if part < 2:
            total *= tl.rsqrt(tl.sum(total * total, 0) + L2_EPS) * (KEY_DIM**-0.5 if part == 0 else 1.0)
        tl.store(mixed + row * (KEY_HEADS * TOKEN) + columns, total, mask=real)

    members = tl.arange(0, triton.next_power_of_2(SHARE))
    heads, present = head * SHARE + members, members < SHARE
    b = tl.load(projected + row * WIDTH + GATES + heads, mask=present, other=0.0).to(tl.float32)
    a = tl.load(projected + row * WIDTH + GATES + KEY_HEADS * SHARE + heads, mask=present, other=0.0).to(tl.float32)
    a += tl.load(decay_bias + heads, mask=present, other=0.0)
    decay = tl.exp(-tl.load(decay_rate + heads, mask=present, other=0.0) * _softplus(a))
    own_gates = gates + (row * (KEY_HEADS * SHARE) + heads) * 2
    tl.store(own_gates, decay, mask=present)
    tl.store(own_gates + 1, 1 / (1 + tl.exp(-b)), mask=present)


@triton.jit
def recur(
    mixed: tl.tensor,
    gates: tl.tensor,
    results: tl.tensor,  # float32 [row, value_head, value_dim]
    states: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    first_targets: tl.tensor,
    second_targets: tl.tensor,
    SLOT: tl.constexpr,
    HEAD: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PAST: tl.constexpr,
    TILE_VALUES: tl.constexpr,
) -> None:
    """A program takes some columns of one value head's state through one sequence's rows."""
    TOKEN: tl.constexpr = 2 * KEY_DIM + SHARE * VALUE_DIM
    head, sequence = tl.program_id(1), tl.program_id(2)
    begin, end = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1).to(tl.int64)
    if begin == end:
        return
    keys = tl.arange(0, triton.next_power_of_2(KEY_DIM))
    values = tl.program_id(0) * TILE_VALUES + tl.arange(0, TILE_VALUES)
    real_keys, real_values = keys < KEY_DIM, values < VALUE_DIM
    real = real_keys[:, None] & real_values[None, :]
    matrix = states + head // SHARE * HEAD + PAST * TOKEN + head % SHARE * (KEY_DIM * VALUE_DIM)
    places = keys[:, None] * VALUE_DIM + values[None, :]
    source = tl.load(sources + sequence).to(tl.int64)
    state = tl.load(matrix + source * SLOT + places, mask=real & (source >= 0), other=0.0)

    for row in tl.range(begin, end, num_stages=3):
        given, own = mixed + row * (KEY_HEADS * TOKEN), row * (KEY_HEADS * SHARE) + head
        query = tl.load(given + head // SHARE * KEY_DIM + keys, mask=real_keys, other=0.0)
        key = tl.load(given + (KEY_HEADS + head // SHARE) * KEY_DIM + keys, mask=real_keys, other=0.0)
        value = tl.load(given + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values, mask=real_values, other=0.0)
        first, second = tl.load(first_targets + row), tl.load(second_targets + row)
        state *= tl.load(gates + 2 * own)
        change = (value - tl.sum(key[:, None] * state, 0)) * tl.load(gates + 2 * own + 1)
        state += key[:, None] * change[None, :]
        tl.store(results + own * VALUE_DIM + values, tl.sum(query[:, None] * state, 0), mask=real_values)
        if first >= 0:
            tl.store(matrix + first.to(tl.int64) * SLOT + places, state, mask=real)
        if second >= 0:
            tl.store(matrix + second.to(tl.int64) * SLOT + places, state, mask=real)


@triton.jit
def finish(
    projected: tl.tensor,
    results: tl.tensor,
    normed: tl.tensor,
    pasts: tl.tensor,
    states: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    sequence_of_row: tl.tensor,
    starts: tl.tensor,
    first_targets: tl.tensor,
    second_targets: tl.tensor,
    SLOT: tl.constexpr,
    HEAD: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PAST: tl.constexpr,
) -> None:
    """For one row's key head: the gated norm, and the convolution's last inputs into the row's targets."""
    TOKEN: tl.constexpr = 2 * KEY_DIM + SHARE * VALUE_DIM
    WIDTH: tl.constexpr = KEY_HEADS * (TOKEN + SHARE * VALUE_DIM + 2 * SHARE)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members = tl.arange(0, triton.next_power_of_2(SHARE))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(VALUE_DIM))[None, :]
    own, present = (head * SHARE + members) * VALUE_DIM + dims, (members < SHARE) & (dims < VALUE_DIM)
    y = tl.load(results + row * (KEY_HEADS * SHARE * VALUE_DIM) + own, mask=present, other=0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1) / VALUE_DIM + eps)[:, None] * tl.load(weight + dims, mask=dims < VALUE_DIM)
    z = tl.load(projected + row * WIDTH + KEY_HEADS * TOKEN + own, mask=present, other=0.0).to(tl.float32)
    tl.store(normed + row * (KEY_HEADS * SHARE * VALUE_DIM) + own, y * activated(z, "silu"), mask=present)

    first, second = tl.load(first_targets + row).to(tl.int64), tl.load(second_targets + row).to(tl.int64)
    if (first >= 0) | (second >= 0):
        sequence = tl.load(sequence_of_row + row)
        step = row - tl.load(starts + sequence)
        copy = pasts + (sequence.to(tl.int64) * KEY_HEADS + head) * (PAST * TOKEN)
        for part in tl.static_range(3):
            columns, places, real = _channels(head, part, KEY_HEADS, KEY_DIM, SHARE * VALUE_DIM)
            for token in tl.static_range(PAST):
                is_new = step + token + 1 >= PAST
                new = tl.load(projected + (row + token + 1 - PAST) * WIDTH + columns, mask=real & is_new, other=0.0)
                old = tl.load(copy + (step + token + 1) * TOKEN + places, mask=real & ~is_new, other=0.0)
                kept = tl.where(is_new, new.to(tl.float32), old)
                stored = states + head * HEAD + token * TOKEN + places
                tl.store(stored + first * SLOT, kept, mask=real & (first >= 0))
                tl.store(stored + second * SLOT, kept, mask=real & (second >= 0))


def delta_net(projected: Tensor, store: StateStore, layer: DeltaLayer, step: Staged) -> Tensor:
    shape, rows = store.shape, len(projected)
    sizes = {
        "SLOT": math.prod(shape.portable),
        "HEAD": shape.portable[2],
        "KEY_HEADS": shape.key_heads,
        "SHARE": shape.values_per_key,
        "KEY_DIM": shape.key_dim,
        "VALUE_DIM": shape.value_dim,
        "PAST": shape.conv_kernel - 1,
    }
    assert projected.is_contiguous()
    mixed = projected.new_empty(rows, layer.conv.shape[1], dtype=torch.float32)
    gates = mixed.new_empty(rows, shape.value_heads, 2)
    pasts = mixed.new_empty(step.sequences, shape.key_heads, *shape.conv_shape)
    results = mixed.new_empty(rows, shape.value_heads * shape.value_dim)
    normed, states = torch.empty_like(results, dtype=projected.dtype), store.data[0, layer.index]

    weights, places = (layer.conv.contiguous(), layer.decay_rate, layer.decay_bias), (step.sequence_of_row, step.starts)
    convolve[rows, shape.key_heads](
        projected, mixed, gates, pasts, states, *weights, *places, step.state_sources, **sizes, num_warps=2
    )
    tile = min(triton.next_power_of_2(shape.value_dim), STATE_TILE // triton.next_power_of_2(shape.key_dim))
    slots = step.state_sources, *step.state_targets
    recur[triton.cdiv(shape.value_dim, tile), shape.value_heads, step.sequences](
        mixed, gates, results, states, step.starts, *slots, **sizes, TILE_VALUES=tile, num_warps=1
    )
    norm = layer.norm.weight, float(layer.norm.eps)
    finish[rows, shape.key_heads](
        projected, results, normed, pasts, states, *norm, *places, *step.state_targets, **sizes, num_warps=2
    )
    return normed
