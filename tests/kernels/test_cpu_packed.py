"""Quantized checkpoints on the fast path: every code keeps its value and its size, in any batch."""

import functools
import re

import pytest
import torch

from kvferry.kernels.conformance import FEATURE_CHECKS, Case, Trial
from kvferry.kernels.contract import PackedShape
from kvferry.kernels.cpu import jit
from kvferry.kernels.cpu.backend import CpuBackend
from kvferry.kernels.cpu.products.packed import PackedCoding
from kvferry.kernels.cpu.products.scaled_inputs import round_inputs
from kvferry.kernels.cpu.products.scaled_product import scaled_product
from kvferry.kernels.cpu.target import host
from kvferry.kernels.packed import PackedRows, dequantize
from kvferry.kernels.packed_checks import packed_matrices, random_rows
from kvferry.kernels.packing import SAMPLES
from support.processors import TARGETS

BF16, F32 = torch.bfloat16, torch.float32
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def fast_path(processor=None, threads=2):
    if processor and not host().has(processor):
        pytest.skip(f"this processor has no {processor}")
    return CpuBackend(threads, TARGETS.get(processor))


def filled(backend, packing, dtype, rows):
    outputs, inputs = rows.codes.shape
    matrix = backend.new_packed_matrix(PackedShape(outputs, inputs, dtype, False, packing, inputs))
    matrix.fill_packed(0, rows)
    return matrix


# Each compiles a product, so between them they have each way to unpack once, and not every pairing.
@pytest.mark.parametrize(
    ("name", "dtype", "processor"),
    [
        ("fp8_blocks", BF16, None),
        ("gptq_ordered", BF16, None),
        slow("int8", BF16, None),
        slow("int4", BF16, None),
        slow("nvfp4", BF16, None),
        slow("int8_groups", F32, None),
        slow("mxfp4", F32, None),
        slow("fp8", BF16, "avx2"),
        slow("mxfp4", BF16, "avx2"),
        slow("awq", BF16, "avx2"),
        slow("int8_groups", BF16, "sse2"),
        slow("int4", F32, "sse2"),
        slow("nvfp4", BF16, "sse2"),
    ],
    ids=str,
)
def test_a_product_keeps_every_code_and_has_the_same_bits_in_any_batch(name, dtype, processor):
    backend, packing = fast_path(processor), SAMPLES[name]
    trial = Trial(backend, Case(dtype=dtype))
    ours, theirs = packed_matrices(trial, packing, 200, 280)

    # A zero point is subtracted from the sum, which leaves a rounding error beside the weights of a group.
    noise = 1e-7 if packing.zeros else 0
    torch.testing.assert_close(backend.linear(torch.eye(280), ours).T, theirs.weight, rtol=1e-6, atol=noise)

    if not packing.ordered:
        batch = trial.batch([(0, 50)])
        entries = theirs.weight[batch.token_ids + 130]
        torch.testing.assert_close(backend.embed(ours, batch, offset=130), entries, rtol=1e-6, atol=noise)

    x = torch.randn(150, 280, generator=trial.generator)
    whole, exact = backend.linear(x, ours), x.double() @ theirs.weight.double().T
    assert (whole - exact).norm() < (1e-6 if dtype == F32 else 1e-4) * exact.norm()
    for threads, rows in ((1, 1), (2, 1), (3, 2), (2, 5), (1, 7), (2, 33)):
        assert torch.equal(fast_path(processor, threads).linear(x[40 : 40 + rows], ours), whole[40 : 40 + rows])


@pytest.mark.parametrize(
    ("use", "name", "dtype"),
    [slow("linear", "awq", F32), slow("experts", "gptq_ordered", F32), slow("experts", "mxfp4", BF16)],
    ids=str,
)
def test_conforms(use, name, dtype):
    FEATURE_CHECKS[f"packed_{use}"](Trial(fast_path(), Case(dtype=dtype, packings=((use, SAMPLES[name]),))))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "processor", "code", "scale"), [("int8", None, 0, 1.0), ("mxfp4", "avx2", 7, 127)])
def test_the_largest_codes_and_inputs_cannot_overflow(name, processor, code, scale):
    backend, packing = fast_path(processor), SAMPLES[name]
    codes, scales = torch.full((16, 256), code, dtype=torch.uint8), torch.full((16, packing.groups(256)), scale)
    rows = PackedRows(codes, scales if packing.is_integer else scales.byte())
    result = backend.linear(torch.ones(2, 256), filled(backend, packing, BF16, rows))
    torch.testing.assert_close(result, dequantize(rows, packing).sum(1).expand(2, -1))


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(fault):
    packing, x = SAMPLES["fp8_blocks"], torch.zeros(3, 70)
    x[1, 69] = fault
    rows = random_rows(Trial(fast_path(), Case()), packing, 20, 70)
    result = fast_path().linear(x, filled(fast_path(), packing, BF16, rows))
    assert not result[1].isfinite().any() and not result[::2].any()


@pytest.mark.parametrize("packing", SAMPLES.values(), ids=SAMPLES)
def test_a_matrix_is_hardly_larger_than_its_codes_and_scales(packing):
    matrix = fast_path().new_packed_matrix(PackedShape(576, 1536, BF16, False, packing, 1536))
    assert matrix.data.nbytes + matrix.factors.nbytes < 1.02 * 576 * packing.row_bytes(1536)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "name", "instruction"),
    [
        ("neon", "fp8", r"fcvtl2\s+v\d+\.4s"),
        ("neon", "gptq_ordered", r"[su]cvtf\s+v\d+\.4s"),
        ("avx512vnni", "awq", r"vpdpwssds.*%zmm"),
        ("avxvnni", "nvfp4", r"vpdpwssds.*%ymm"),
    ],
)
def test_compiles_to_whole_vectors_for_other_processors(processor, name, instruction):
    target = TARGETS[processor]
    coding, emit = PackedCoding.of_packing(target, SAMPLES[name], BF16), jit.target_machine(target).emit_assembly
    assert re.search(instruction, emit(jit.optimized(scaled_product, target, coding, None, False)))
    assert emit(jit.optimized(round_inputs, target, coding))
