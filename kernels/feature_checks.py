"""The conformance checks of what only some models use: experts, recurrent state, and kinds of attention."""

from collections.abc import Callable
from dataclasses import fields, replace
from itertools import product
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels import packed_checks
from kvferry.kernels.adapter_checks import adapt, check_lora, merged_product
from kvferry.kernels.contract import MatrixStack
from kvferry.kernels.operands import AttentionLayer, Batch, Clamp, DeltaLayer, Norm, Routing
from kvferry.kernels.quantization import quantize
from kvferry.kernels.trial import BLOCKS, STATE_SLOTS, Trial, expect_close

Record = TypeVar("Record", AttentionLayer, DeltaLayer, Routing)
EXPERTS = 7
SLOTS = range(STATE_SLOTS)


def _given(trial: Trial, record: Record) -> Record:
    """With its tensors on the back end's device."""
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    values |= {name: each.to(trial.backend.device) for name, each in values.items() if isinstance(each, Tensor)}
    values |= {name: trial.give_norm(each) for name, each in values.items() if isinstance(each, Norm)}
    return type(record)(**values)


def _stacks(
    trial: Trial, outputs: int, inputs: int, gated: bool, bias: bool, bits: int | None = None
) -> tuple[MatrixStack, MatrixStack]:
    ours = trial.backend.new_matrix_stack(EXPERTS, outputs, inputs, trial.case.dtype, gated, bits)
    theirs = trial.reference.new_matrix_stack(EXPERTS, outputs, inputs, torch.float32, gated)
    for expert, part, (first, end) in product(range(EXPERTS), range(1 + gated), ((0, 5), (5, outputs))):
        weights, offsets = trial.random(end - first, inputs, scale=inputs**-0.5), trial.random(end - first, scale=0.3)
        ours.matrices[expert].fill(first, weights, part)
        theirs.matrices[expert].fill(first, quantize(weights, bits).weights(inputs) if bits else weights, part)
        for stack in (ours, theirs) if bias else ():
            stack.matrices[expert].fill_bias(first, offsets, part)
    return ours, theirs


def _check_experts(trial: Trial, bits: int | None) -> None:
    # With bfloat16 weights, a product may round its inputs to 16 bits, and the second one's inputs lie on no grid.
    precision = torch.uint8 if bits else torch.float16 if trial.case.dtype == torch.bfloat16 else None
    for routing, hidden, width, bias in (
        (Routing(2, "silu"), 64, 32, False),
        (Routing(3, "gelu_tanh", renormalize=False, scales=1 + trial.random(EXPERTS, scale=0.3)), 77, 45, False),
        (Routing(4, Clamp(1.0, 1.702)), 40, 131, True),
    ):
        ups, downs = _stacks(trial, width, hidden, True, bias, bits), _stacks(trial, hidden, width, False, bias, bits)
        for rows in (1, 2, 7, 100):
            x, scores = trial.random(rows, hidden), trial.random(rows, EXPERTS)
            scores[1::5] = scores[1::5].round()  # ties
            scores[:, 1] = -9  # an expert with no rows
            residual = trial.random(rows, hidden) if rows % 2 else None
            add_to = None if residual is None else trial.give(residual)
            given = trial.give(x), trial.give(scores), ups[0], downs[0], _given(trial, routing), add_to
            expected = trial.reference.experts(x, scores, ups[1], downs[1], routing, residual)
            trial.expect(trial.backend.experts(*given), expected, precision)


def check_experts(trial: Trial) -> None:
    _check_experts(trial, None)


def check_quantized_experts(trial: Trial) -> None:
    for bits in (8, 4):
        _check_experts(trial, bits)


def _delta_layer(trial: Trial) -> DeltaLayer:
    shape = trial.states[0].shape
    conv = trial.random(shape.conv_kernel, sum(shape.projected_widths[:3]), scale=0.5)
    rate, bias = trial.random(2, shape.value_heads)
    return DeltaLayer(1, conv, rate.exp() / 4, bias, Norm(trial.random(shape.value_dim), 1e-4))


def check_delta_net(trial: Trial) -> None:
    (ours, theirs), layer = trial.states, _delta_layer(trial)
    trial.fill_states()
    # A sequence is its source and its rows. A target is (which of the two, row, slot).
    for sequences, targets in (
        (((-1, 37), (3, 2), (5, 1), (5, 6)), ((0, 36, 0), (1, 36, 9), (1, 15, 1), (0, 37, 3), (0, 38, 4), (1, 39, 7))),
        (((0, 1), (-1, 1), (4, 1), (1, 1)), ((0, 0, 0), (0, 1, 15), (0, 2, 4), (1, 2, 8), (0, 3, 2))),
    ):
        batch = trial.batch([(0 if source < 0 else 9, rows) for source, rows in sequences])
        slots = np.full((2, batch.rows), -1, np.int32)
        for which, row, slot in targets:
            slots[which, row] = slot
        sources = np.array([source for source, _ in sequences], np.int32)
        batch = replace(batch, state_sources=sources, state_targets=slots)
        projected = trial.random(batch.rows, sum(ours.shape.projected_widths))
        result = trial.backend.delta_net(trial.give(projected), ours, _given(trial, layer), batch)
        trial.expect(result, trial.reference.delta_net(projected, theirs, layer, batch))
        trial.expect(ours.export_slots(SLOTS), theirs.export_slots(SLOTS))


def check_state_copy(trial: Trial) -> None:
    store, expected = trial.states[0], trial.fill_states()
    store.copy([3, 3, STATE_SLOTS - 1], [0, 9, 4])
    expected[[0, 9, 4]] = expected[[3, 3, -1]]
    expect_close(store.export_slots(SLOTS), expected, 0)


def check_state_swap(trial: Trial) -> None:
    store, expected = trial.states[0], trial.fill_states()
    store.import_slots([7, 2], store.export_slots([STATE_SLOTS - 1, 0]))
    swap = store.new_swap(4)
    swap.swap_out([10, 4, 5], [3, 0, 2])
    swap.swap_in([2, 3, 0], [4, 11, 8])
    expected[[7, 2, 4, 11, 8]] = expected[[-1, 0, 5, 10, 4]]
    expect_close(store.export_slots(SLOTS), expected, 0)


def check_multiply(trial: Trial) -> None:
    for width in (64, 77):
        x, wide, residual = trial.random(3, 9, width)
        for by, sigmoid in ((0.3, False), *product((wide, trial.random(9, 1)), (False, True))):
            given = trial.give(by) if isinstance(by, Tensor) else by
            for add_to in (None, residual):
                added = None if add_to is None else trial.give(add_to)
                result = trial.backend.multiply(trial.give(x), given, sigmoid=sigmoid, add_to=added)
                trial.expect(result, trial.reference.multiply(x, by, sigmoid=sigmoid, add_to=add_to))


def _rotary(trial: Trial, pairs: int) -> Tensor:
    angles = trial.random(256, pairs, scale=3)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def _attention_layer(trial: Trial) -> AttentionLayer:
    dim = trial.case.head_dim
    query_norm, key_norm = (Norm(1 + trial.random(dim, scale=0.3), 1e-6) for _ in range(2))
    layer = AttentionLayer(1, 1, trial.case.heads, dim**-0.5)
    return replace(layer, rotary=_rotary(trial, dim // 2), query_norm=query_norm, key_norm=key_norm)


def _check_attention_layer(trial: Trial, layer: AttentionLayer) -> None:
    """Store and attend: prompts over a prefix, and then decoding within a window."""
    kv_heads, dim = trial.case.kv_heads, trial.case.head_dim
    ours, theirs = trial.stores()
    for spans, window in (([(0, 19), (45, 1), (130, 21)], None), ([(0, 1), (16, 1), (200, 1)], 21)):
        layer, batch = replace(layer, window=window), trial.batch(spans, window)
        given = _given(trial, layer)
        qkv = trial.random(batch.rows, (layer.heads + (0 if layer.shared_kv else 2 * kv_heads)) * dim)
        queries = trial.reference.rotate_and_cache(qkv, theirs, layer, batch)
        trial.expect(trial.backend.rotate_and_cache(trial.give(qkv), ours, given, batch), queries)
        stored = ours.export_blocks(range(BLOCKS))
        trial.expect(stored, theirs.export_blocks(range(BLOCKS)), trial.shape.dtype)
        theirs.import_blocks(range(BLOCKS), stored)  # the two may have rounded differently
        result = trial.backend.attention(trial.give(queries), ours, given, batch)
        trial.expect(result, trial.reference.attention(queries, theirs, layer, batch), ours.arithmetic)


def check_sinks(trial: Trial) -> None:
    layer = AttentionLayer(1, 1, trial.case.heads, trial.case.head_dim**-0.5)
    _check_attention_layer(trial, replace(layer, sinks=2 + trial.random(layer.heads, scale=2)))


def check_partial_rotary(trial: Trial) -> None:
    for eighths in (1, 3):
        rotary = _rotary(trial, max(1, trial.case.head_dim * eighths // 8))
        _check_attention_layer(trial, replace(_attention_layer(trial), rotary=rotary))


def check_value_norm(trial: Trial) -> None:
    norm = Norm(trial.random(trial.case.head_dim), 1e-6)
    _check_attention_layer(trial, replace(_attention_layer(trial), value_norm=norm))


def check_shared_kv(trial: Trial) -> None:
    _check_attention_layer(trial, replace(_attention_layer(trial), key_norm=None, shared_kv=True))


def other_layers(trial: Trial, width: int) -> Callable[[int, Tensor, Batch], Tensor]:
    """The rest of a forward pass, for the case's features. Side 0 is the back end's, and side 1 the reference's."""
    features = trial.case.features
    if "delta_net" in features:
        shape, layer = trial.states[0].shape, _delta_layer(trial)
        layers, inward = (_given(trial, layer), layer), trial.matrices(sum(shape.projected_widths), width)
        outward = trial.matrices(width, shape.value_heads * shape.value_dim)
        trial.fill_states()
    if "experts" in features:
        ups, downs = _stacks(trial, 32, width, True, False), _stacks(trial, width, 32, False, False)
        for packing in packed_checks.packings(trial, "experts")[:1] if trial.case.packings else ():
            ups = packed_checks.packed_stacks(trial, packing, EXPERTS, 32, width, True)
            downs = packed_checks.packed_stacks(trial, packing, EXPERTS, width, 32, False)
        # Scores from a table are exact, so that rounding can't choose other experts.
        scores = trial.matrices(50, EXPERTS)
    packings = packed_checks.packings(trial, "linear") if trial.case.packings else []
    packed = [packed_checks.packed_matrices(trial, packing, width, width) for packing in packings]
    if "lora" in features:
        adapted = packed[0] if packed else trial.matrices(width, width)
        merged = adapt(trial, *adapted, (width - 16, 16))

    def forward(side: int, x: Tensor, batch: Batch) -> Tensor:
        backend = (trial.backend, trial.reference)[side]
        if "delta_net" in features:
            mixed = backend.delta_net(backend.linear(x, inward[side]), trial.states[side], layers[side], batch)
            x = backend.linear(mixed, outward[side], add_to=x)
        if "experts" in features:
            x = backend.experts(x, backend.embed(scores[side], batch), ups[side], downs[side], Routing(2, "silu"))
        for pair in packed:
            x = backend.linear(x, pair[side])
        if "lora" in features:
            x = merged_product(trial, x, merged, batch) if side else backend.adapted_linear(x, adapted[0], batch)
        return backend.multiply(x, x, sigmoid=True) if "multiply" in features else x

    return forward


def expect_same_states(trial: Trial, actual: Callable[[], object], expected: Callable[[], object]) -> None:
    """From the same start, both leave the same in every slot of the back end's store."""
    store, before = trial.states[0], trial.fill_states()
    actual()
    after = store.export_slots(SLOTS)
    store.import_slots(SLOTS, before)
    expected()
    trial.expect(after, store.export_slots(SLOTS), trial.pass_precision)


CHECKS = (
    check_experts,
    check_quantized_experts,
    check_delta_net,
    check_state_copy,
    check_state_swap,
    check_multiply,
    check_sinks,
    check_partial_rotary,
    check_value_norm,
    check_shared_kv,
    check_lora,
    *packed_checks.CHECKS,
)
