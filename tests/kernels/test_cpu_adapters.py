"""LoRA on the fast path: a row's bits depend on its own adapter, and on nothing else."""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvferry.kernels.adapters import NO_ADAPTER, AdapterShape, LowRank
from kvferry.kernels.conformance import Case, Trial
from kvferry.kernels.cpu import jit
from kvferry.kernels.cpu.backend import CpuBackend
from kvferry.kernels.cpu.products import adapters
from support.processors import TARGETS

OUTPUTS, INPUTS = 333, 131
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
fast_path = functools.cache(CpuBackend)


def updates(*ranks):
    return [LowRank(torch.randn(rank, INPUTS), torch.randn(OUTPUTS, rank), 0.01) if rank else None for rank in ranks]


def gated_matrix(dtype, bits=None):
    torch.manual_seed(0)
    (matrix,) = fast_path(2).new_matrix_stack(1, OUTPUTS, INPUTS, dtype, True, bits).matrices
    for part in range(2):
        matrix.fill(0, torch.randn(OUTPUTS, INPUTS) / 10, part)
    return matrix


def with_slots(matrix, max_rank, *contents):
    matrix.adapters = fast_path(2).new_adapters(matrix, AdapterShape(len(contents), max_rank, (OUTPUTS,) * 2, INPUTS))
    for slot, each in enumerate(contents):
        matrix.adapters.fill(slot, each)
    return matrix


def batch_of(*sequences):
    """A sequence is its slot and its rows."""
    batch = Trial(fast_path(2), Case()).batch([(0, rows) for _, rows in sequences])
    return replace(batch, adapter_slots=np.array([slot for slot, _ in sequences], np.int32))


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.bfloat16, None), slow(torch.float16, None), slow(torch.bfloat16, 4)], ids=str
)
def test_a_row_has_the_same_bits_in_any_batch_in_any_slot_beside_any_adapters(dtype, bits):
    matrix, x, own = gated_matrix(dtype, bits), torch.randn(100, INPUTS), updates(5, 18)

    def run(threads, rows, *sequences):
        return fast_path(threads).adapted_linear(rows, matrix, batch_of(*sequences), activation="silu")

    plain = fast_path(2).linear(x, matrix, activation="silu")
    with_slots(matrix, 18, own)
    alone = run(2, x, (0, 100))
    assert not torch.isclose(alone, plain).all(1).any()

    with_slots(matrix, 64, updates(64, 1), updates(0, 7), own)
    for threads, count in ((1, 1), (3, 2), (2, 7)):
        assert torch.equal(run(threads, x[40 : 40 + count], (2, count)), alone[40 : 40 + count])
    mixed = run(3, x, (2, 3), (0, 30), (NO_ADAPTER, 7), (2, 50), (1, 9), (NO_ADAPTER, 1))
    assert torch.equal(mixed[:3], alone[:3]) and torch.equal(mixed[40:90], alone[40:90])
    assert torch.equal(mixed[33:40], plain[33:40]) and torch.equal(mixed[99], plain[99])


def test_a_compiled_pass_sees_a_slot_that_is_filled_later_and_keeps_nothing_of_its_last_step():
    backend, x = fast_path(2), torch.randn(8, INPUTS)
    matrix = with_slots(gated_matrix(torch.bfloat16), 8, updates(0, 0), updates(8, 8))

    def forward(batch):
        return backend.adapted_linear(x, matrix, batch, activation="silu")

    compiled, plain = backend.compile(forward, max_rows=8), backend.linear(x, matrix, activation="silu")
    batch = batch_of((0, 5), (1, 3))
    assert torch.equal(compiled(batch)[:5], plain[:5])
    matrix.adapters.fill(0, updates(3, 2))
    assert torch.equal(compiled(batch), forward(batch)) and not torch.equal(compiled(batch)[:5], plain[:5])
    assert torch.equal(compiled(batch_of((NO_ADAPTER, 8))), plain)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [adapters.shrink, adapters.expand])
def test_compiles_to_whole_vectors_for_arm(kernel):
    target = TARGETS["neon"]
    assembly = jit.target_machine(target).emit_assembly(jit.optimized(kernel, target, torch.bfloat16))
    assert re.search(r"fmla\s+v\d+\.4s", assembly)
