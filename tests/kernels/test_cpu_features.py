"""The fast path's experts, delta net and kinds of attention: right, and the same bits however rows are batched."""

import functools
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from kvferry.kernels.conformance import ALL_CHECKS, FEATURE_CHECKS, Case, Trial
from kvferry.kernels.cpu import attention, delta_net, jit, rowwise
from kvferry.kernels.cpu.backend import CpuBackend
from kvferry.kernels.cpu.products import experts
from kvferry.kernels.cpu.products.coding import Coding
from kvferry.kernels.cpu.products.float_product import float_product
from kvferry.kernels.cpu.products.scaled_inputs import round_inputs
from kvferry.kernels.cpu.products.scaled_product import scaled_product
from kvferry.kernels.cpu.target import host
from kvferry.kernels.operands import Batch, Clamp, DeltaLayer, Norm, Routing, StateShape
from kvferry.kernels.registry import FEATURES, Needs
from support.processors import TARGETS

CHECKS = FEATURE_CHECKS | {"compile": ALL_CHECKS["compile"]}
ATTENTION_CHECKS = ["sinks", "partial_rotary", "value_norm", "shared_kv"]
EVERYTHING = Case(features=tuple(FEATURES))
ROUTING = Routing(2, "silu")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def fast_path(threads=2, target=None):
    return CpuBackend(threads, target)


@pytest.mark.parametrize("check", [slow(name) if name.startswith(("quantized", "packed")) else name for name in CHECKS])
@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32)], ids=str)
def test_conforms(dtype, check):
    CHECKS[check](Trial(fast_path(), replace(EVERYTHING, dtype=dtype)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [Case(4, 1, 512, dtype=torch.bfloat16), Case(7, 1, 12, 32, kv_dtype=torch.uint8)], ids=["512", "u8"]
)
def test_attention_conforms_with_the_largest_heads_and_in_8_bits(case):
    for check in ATTENTION_CHECKS:
        CHECKS[check](Trial(fast_path(), case))


@pytest.mark.parametrize("state", [(1, 3, 128, 128, 4), (3, 3, 7, 5, 2)], ids=str)
def test_the_delta_net_conforms_at_any_shape(state):
    CHECKS["delta_net"](Trial(fast_path(), Case(state=state)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sse2", "avx2"])
def test_conforms_with_narrower_vectors(name):
    """SSE2's vectors are as wide as NEON's."""
    if not host().has(name):
        pytest.skip(f"this processor has no {name}")
    for check in ("experts", "delta_net", "multiply", "sinks", "partial_rotary", "lora"):
        CHECKS[check](Trial(fast_path(target=TARGETS[name]), Case(dtype=torch.float16)))


@pytest.mark.slow
def test_compiles_to_whole_vectors_for_arm():
    target = TARGETS["dotprod"]

    def assembly(kernel, *variant):
        return jit.target_machine(target).emit_assembly(jit.optimized(kernel, target, *variant))

    for kernel, *variant in (
        (delta_net.delta_net, delta_net.HeadShape(128, 128, 2, 4)),
        (float_product, torch.bfloat16, Clamp(7.0, 1.702), True, True),
        (attention.attention, 256, torch.bfloat16),
        (rowwise.multiply, "rows", True),
        (experts.route, 128, 8),
        (experts.weighted_sum,),
    ):
        assert re.search(r"fmla\s+v\d+\.4s", assembly(kernel, *variant))
    assert "sdot" in assembly(scaled_product, Coding.of(target, 4), "silu", True, True)
    assert assembly(round_inputs, Coding.of(target, 4), 8) and assembly(experts.group, 128, 8)
    assert assembly(experts.scatter) and assembly(rowwise.rotate_and_cache, 256, torch.bfloat16)


def stacks(dtype, bits=None):
    torch.manual_seed(0)
    up = fast_path().new_matrix_stack(7, 70, 131, dtype, True, bits)
    down = fast_path().new_matrix_stack(7, 131, 70, dtype, False, bits)
    for matrix in (*up.matrices, *down.matrices):
        for part in range(1 + matrix.gated):
            matrix.fill(0, torch.randn(matrix.outputs, matrix.inputs) / 10, part)
    return up, down


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.bfloat16, None), slow(torch.float32, None), slow(torch.bfloat16, 4)], ids=str
)
def test_a_row_of_the_experts_has_the_same_bits_in_any_batch_on_any_threads(dtype, bits):
    matrices, x, scores = stacks(dtype, bits), torch.randn(400, 131), torch.randn(400, 7)
    whole = fast_path().experts(x, scores, *matrices, ROUTING)
    for threads, count in ((1, 1), (2, 1), (3, 2), (1, 5), (3, 33), (1, 200)):
        rows = slice(40, 40 + count)
        assert torch.equal(fast_path(threads).experts(x[rows], scores[rows], *matrices, ROUTING), whole[rows])


@pytest.mark.parametrize("fault", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_scores_that_are_not_finite_spoil_no_other_row(fault):
    matrices, x, scores = stacks(torch.bfloat16), torch.randn(3, 131), torch.randn(3, 7)
    sound = fast_path().experts(x, scores, *matrices, ROUTING)
    scores[1] = fault
    assert torch.equal(fast_path().experts(x, scores, *matrices, ROUTING)[::2], sound[::2])


def test_an_expert_that_no_row_chose_is_not_read():
    (up, down), x, scores = stacks(torch.bfloat16), torch.randn(9, 131), torch.randn(9, 7)
    scores[:, 3] = -9
    before = fast_path().experts(x, scores, up, down, ROUTING)
    up.matrices[3].data = down.matrices[3].data = None  # reading it would crash
    assert torch.equal(fast_path().experts(x, scores, up, down, ROUTING), before)


def test_the_delta_net_has_the_same_bits_however_it_is_chunked():
    torch.manual_seed(0)
    shape = StateShape(1, *Needs.state)
    conv, (rate, bias) = torch.randn(4, sum(shape.projected_widths[:3])), torch.rand(2, shape.value_heads)
    layer = DeltaLayer(0, conv, rate, bias, Norm(torch.randn(shape.value_dim), 1e-6))
    projected = torch.randn(100, sum(shape.projected_widths))

    def run(threads, *cuts):
        backend, results = fast_path(threads), []
        states = backend.new_state_store(shape, 2)
        for first, end in pairwise((0, *cuts, 100)):
            positions, targets = np.arange(first, end, dtype=np.int32), np.full((2, end - first), -1, np.int32)
            targets[0, -1] = 0
            targets[0, positions == 47] = 1  # a snapshot, in mid-chunk
            batch = Batch(positions, positions, np.array([0, end - first]), np.zeros((0, 1, 0), np.int32))
            batch = replace(batch, state_sources=np.array([0 if first else -1]), state_targets=targets)
            results.append(backend.delta_net(projected[first:end], states, layer, batch))
        return torch.cat(results), states.export_slots([0, 1])

    whole = run(2)
    for chunked in (run(1, 1, 2, 35, 99), run(3, *range(1, 48), *range(49, 100))):
        assert all(map(torch.equal, chunked, whole))
