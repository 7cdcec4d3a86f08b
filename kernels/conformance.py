"""The checks that hold every back end to the reference.

They are part of the package, not of the tests, so that they can run on a user's hardware at a real model's shape.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels import feature_checks
from kvferry.kernels.contract import Forward, QuantizingBackend, QueuedBackend
from kvferry.kernels.operands import GROUP, Activation, AttentionLayer, Batch, Bounds, Draw, Norm
from kvferry.kernels.quantization import quantize
from kvferry.kernels.trial import (
    BLOCKS,
    TOLERANCE,
    Case,
    Trial,
    WrongNumbers,
    expect_close,
    expect_same_blocks,
)

__all__ = ["ALL_CHECKS", "BLOCKS", "FEATURE_CHECKS", "TOLERANCE", "Case", "Trial", "WrongNumbers"]


def check_write(trial: Trial) -> None:
    ours, theirs = trial.stores()
    slots = torch.randperm(BLOCKS * trial.shape.block_size, generator=trial.generator)[:37]
    keys, values = trial.random(2, len(slots), trial.case.kv_heads, trial.case.head_dim)
    ours.write(1, trial.give(keys), trial.give(values), slots)
    theirs.write(1, keys, values, slots)
    expect_same_blocks(ours, theirs)


def check_copy(trial: Trial) -> None:
    stores = trial.stores()
    for store in stores:
        store.copy([3, 3, BLOCKS - 1], [0, 9, 4])
    expect_same_blocks(*stores)


def check_swap(trial: Trial) -> None:
    stores = trial.stores()
    foreign = trial.random(2, *trial.shape.portable[:-1], trial.case.head_dim)  # float32, whatever the store holds
    for store in stores:
        store.import_blocks([7, 2, 11], store.export_blocks([BLOCKS - 1, 0, 5]))
        store.import_blocks([1, 20], foreign)
    swap = stores[0].new_swap(8)
    swap.swap_out([30, 4, 17, 18], [5, 0, 6, 2])
    swap.swap_in([6, 2, 0, 5], [4, 25, 8, 9])
    stores[1].import_blocks([4, 25, 8, 9], stores[1].export_blocks([17, 18, 4, 30]))
    expect_same_blocks(*stores)


def _check_attention(trial: Trial, spans: list[tuple[int, int]]) -> None:
    case = trial.case
    ours, theirs = trial.stores()
    limits = [(21 if windowed else None, 2.0 if capped else None) for windowed, capped in case.masks]
    limits += [(1, soft_cap) for window, soft_cap in limits if window][-1:]
    for window, soft_cap in limits:
        layer = AttentionLayer(1, 1, case.heads, 1.5 * case.head_dim**-0.5, window, soft_cap)
        batch = trial.batch(spans, window)
        queries = trial.random(batch.rows, case.heads * case.head_dim)
        result = trial.backend.attention(trial.give(queries), ours, layer, batch)
        trial.expect(result, trial.reference.attention(queries, theirs, layer, batch), ours.arithmetic)


def check_prefill(trial: Trial) -> None:
    _check_attention(trial, [(0, 1), (0, 16), (0, 77), (0, 5)])


def check_prefix_prefill(trial: Trial) -> None:
    _check_attention(trial, [(32, 19), (45, 40), (63, 1), (0, 3), (2 * trial.case.block_size - 3, 7), (245, 20)])


def check_decode(trial: Trial) -> None:
    _check_attention(trial, [(1, 1), (15, 1), (16, 1), (200, 1), (2 * trial.case.block_size, 1)])


def check_rotate_and_cache(trial: Trial) -> None:
    case, device = trial.case, trial.backend.device
    batch = trial.batch([(0, 19), (45, 1), (30, 4)])
    angles = trial.random(64, case.head_dim // 2, scale=3)
    rotary = torch.stack([angles.cos(), angles.sin()], dim=1)
    norms = [Norm(trial.random(case.head_dim), 1e-6) for _ in range(2)]
    plain = AttentionLayer(1, 1, case.heads, 1.0)
    full = replace(plain, rotary=rotary, query_norm=norms[0], key_norm=norms[1])
    given = replace(
        full, rotary=rotary.to(device), query_norm=trial.give_norm(norms[0]), key_norm=trial.give_norm(norms[1])
    )
    for our_layer, their_layer in ((plain, plain), (given, full)):
        ours, theirs = trial.stores()
        qkv = trial.random(batch.rows, (case.heads + 2 * case.kv_heads) * case.head_dim)
        queries = trial.backend.rotate_and_cache(trial.give(qkv), ours, our_layer, batch)
        trial.expect(queries, trial.reference.rotate_and_cache(qkv, theirs, their_layer, batch))
        trial.expect(ours.export_blocks(range(BLOCKS)), theirs.export_blocks(range(BLOCKS)), trial.shape.dtype)


def check_linear(trial: Trial) -> None:
    for (outputs, inputs), rows in product(((64, 64), (77, 131)), (*range(1, 9), 13, 200)):
        ours, theirs = trial.matrices(outputs, inputs, bias=rows % 2 == 0)
        x, residual = trial.random(rows, inputs), trial.random(rows, outputs)
        capped = trial.backend.linear(trial.give(x), ours, soft_cap=1.5)
        trial.expect(capped, trial.reference.linear(x, theirs, soft_cap=1.5))
        added = trial.backend.linear(trial.give(x), ours, add_to=trial.give(residual))
        trial.expect(added, trial.reference.linear(x, theirs, add_to=residual))


def check_activations(trial: Trial) -> None:
    for activation, gated in product(get_args(Activation), (False, True)):
        ours, theirs = trial.matrices(77, 40, gated, bias=True)
        x = trial.random(9, 40)
        result = trial.backend.linear(trial.give(x), ours, activation=activation)
        trial.expect(result, trial.reference.linear(x, theirs, activation=activation))


def check_quantized(trial: Trial) -> None:
    """The inputs lie on the grid that 8 bits would round them to, so the product may lose nothing."""
    backend = trial.backend
    assert isinstance(backend, QuantizingBackend)
    for bits, gated in product((8, 4), (False, True)):
        ours = backend.new_quantized_matrix(77, 131, trial.case.dtype, gated, bits)
        theirs = trial.reference.new_matrix(77, 131, torch.float32, gated)
        for part, (first, end) in product(range(1 + gated), ((0, 5), (5, 77))):
            weights, offsets = trial.random(end - first, 131, scale=0.1), trial.random(end - first)
            ours.fill(first, weights, part)
            theirs.fill(first, quantize(weights, bits).weights(131), part)
            for matrix in (ours, theirs):
                matrix.fill_bias(first, offsets, part)
        activation: Activation | None = "silu" if gated else None
        for rows in (*range(1, 8), 100):
            x = torch.randint(-127, 128, (rows, 131), generator=trial.generator) / 128
            x[:, ::GROUP] = 127 / 128
            result = backend.linear(trial.give(x), ours, activation=activation)
            trial.expect(result, trial.reference.linear(x, theirs, activation=activation))
        batch = trial.batch([(0, 30), (9, 3)])
        if not gated:
            trial.expect(backend.embed(ours, batch, offset=35), trial.reference.embed(theirs, batch, offset=35))


def check_norm(trial: Trial) -> None:
    for width, centered in product((64, 77), (False, True)):
        norm = Norm(trial.random(width), 0.1, centered, trial.random(width) if centered else None)
        x, residual = trial.random(2, 9, width) + 1
        trial.expect(trial.backend.norm(trial.give(x), trial.give_norm(norm)), trial.reference.norm(x, norm))
        added = trial.backend.norm(trial.give(x), trial.give_norm(norm), trial.give(residual))
        trial.expect(added, trial.reference.norm(x, norm, residual))


def check_embed(trial: Trial) -> None:
    ours, theirs = trial.matrices(37, 45)
    batch = trial.batch([(0, 30), (9, 3)])
    tokens = trial.backend.embed(ours, batch, offset=-4, scale=3.0)
    expected = trial.reference.embed(theirs, batch, offset=-4, scale=3.0)
    both = trial.backend.embed(ours, batch, by_position=True, offset=2, add_to=tokens)
    trial.expect(both, trial.reference.embed(theirs, batch, by_position=True, offset=2, add_to=expected))


def check_draw(trial: Trial) -> None:
    logits = torch.randn(3, 1003, generator=trial.generator) * 3
    logits[1, [700, 31, 1002]] = 20  # a tie
    logits[2, ::2] = -torch.inf
    settings = product(range(3), (0.0, 0.5, 1.0, 3.0), (-np.inf, 4.0), (1.0, 0.8, 0.05))
    draws = [
        Draw(row, temperature, 0x9E3779B97F4A7C15 * (number + 1) % 2**64, floor, top_p)
        for number, (row, temperature, floor, top_p) in enumerate(settings)
    ]
    tokens = trial.backend.draw(logits.to(trial.backend.device), draws)
    expect_close(torch.tensor(tokens), torch.tensor(trial.reference.draw(logits, draws)), 0)


def check_token_masks(trial: Trial) -> None:
    logits, allowed = trial.random(4, 45).float(), torch.rand(4, 48, generator=trial.generator) < 0.5
    allowed[1] = True  # a row with no mask
    masks = {row: np.packbits(allowed[row].numpy(), bitorder="little").tobytes() for row in (3, 0, 2)}
    masked = trial.backend.upload(logits.clone())
    trial.backend.apply_token_masks(masked, masks)
    expect_close(masked.cpu().exp(), logits.exp() * allowed[:, :45], 1e-6)


def two_layers(trial: Trial, embedding_scale: float) -> tuple[Forward, Forward]:
    """Ours and the reference's, with the same weights and cache."""
    case = trial.case
    width = case.heads * case.head_dim
    tables, qkvs = trial.matrices(50, width), trial.matrices(width + 2 * case.kv_heads * case.head_dim, width)
    outputs, stores = trial.matrices(width, width), trial.stores()
    more = feature_checks.other_layers(trial, width)

    def forward(side: int, batch: Batch) -> Tensor:
        backend, store = (trial.backend, trial.reference)[side], stores[side]
        x = backend.embed(tables[side], batch, scale=embedding_scale)
        for index in range(2):
            windowed, capped = case.masks[-index]
            limits = (40 if windowed else None, 30.0 if capped else None)
            layer = AttentionLayer(1, index, case.heads, case.head_dim**-0.5, *limits)
            queries = backend.rotate_and_cache(backend.linear(x, qkvs[side]), store, layer, batch)
            x = backend.linear(backend.attention(queries, store, layer, batch), outputs[side], add_to=x)
        return more(side, x, batch)

    return partial(forward, 0), partial(forward, 1)


def check_compile(trial: Trial) -> None:
    forward, _ = two_layers(trial, embedding_scale=8.0)
    compiled = trial.backend.compile(forward, max_rows=32)
    if compiled is forward:  # it would agree with itself
        compiled, forward = two_layers(trial, embedding_scale=1.0)
    for spans in ([(0, 30), (20, 2)], [(70, 1)]):
        batch = trial.batch(spans)
        precision = trial.pass_precision or trial.backend.new_store(trial.shape, 1).arithmetic
        trial.expect(compiled(batch), forward(batch).cpu(), precision)


def check_capture(trial: Trial) -> None:
    """Replays with other lengths, tables and tokens than were captured, and with rows of padding."""
    backend, forward = trial.backend, two_layers(trial, embedding_scale=1.0)[0]
    assert isinstance(backend, QueuedBackend)
    captured = backend.capture(forward, Bounds(2, 4, BLOCKS))
    for spans in ([(3, 1), (150, 1), (16, 1), (40, 1)], [(70, 1), (0, 1), (33, 1)], [(90, 1)], [(5, 3)]):
        batch = trial.batch(spans)
        carrying = replace(
            batch,
            token_ids=np.concatenate([[~1], batch.token_ids[1:]], dtype=np.int32),
            carried=backend.upload(torch.tensor([0, batch.token_ids[0]])),
        )
        if "delta_net" in trial.case.features:
            feature_checks.expect_same_states(trial, partial(captured, carrying), partial(forward, batch))
        trial.expect(captured(carrying).cpu(), forward(batch).cpu(), trial.pass_precision)


Check = Callable[[Trial], None]


def _by_name(*checks: Check) -> dict[str, Check]:
    return {check.__name__.removeprefix("check_"): check for check in checks}


# These depend on the head shape and block size.
CACHE_CHECKS = _by_name(
    check_write, check_copy, check_swap, check_prefill, check_prefix_prefill, check_decode, check_rotate_and_cache
)
COMPUTE_CHECKS = _by_name(
    check_linear, check_activations, check_norm, check_embed, check_draw, check_token_masks, check_compile
)
QUEUE_CHECKS = _by_name(check_capture)  # for a `QueuedBackend`
ALL_CHECKS = CACHE_CHECKS | COMPUTE_CHECKS | QUEUE_CHECKS  # with float weights
QUANTIZING_CHECKS = _by_name(check_quantized)  # for the CPU's back ends
# For the models that need them, on the back ends that have them.
FEATURE_CHECKS = _by_name(*feature_checks.CHECKS)
