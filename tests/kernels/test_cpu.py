import functools
import os
import re

import pytest
import torch

from kvferry.kernels.conformance import CACHE_CHECKS, COMPUTE_CHECKS, QUANTIZING_CHECKS, Case, Trial, two_layers
from kvferry.kernels.cpu import attention, draw, exchange, jit, pool, rowwise
from kvferry.kernels.cpu.backend import CpuBackend
from kvferry.kernels.cpu.products import embedding
from kvferry.kernels.cpu.products.coding import Coding
from kvferry.kernels.cpu.products.float_product import float_product
from kvferry.kernels.cpu.products.scaled_inputs import round_inputs
from kvferry.kernels.cpu.products.scaled_product import scaled_product
from kvferry.kernels.cpu.store import CpuStore
from kvferry.kernels.cpu.target import host
from kvferry.kernels.reference.backend import ReferenceBackend
from support.processors import TARGETS

CHECKS = CACHE_CHECKS | COMPUTE_CHECKS | QUANTIZING_CHECKS
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@functools.cache
def fast_path(target=None):
    return CpuBackend(threads=2, target=target)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", [fast_path, ReferenceBackend])
def test_conforms(backend, dtype, check):
    CHECKS[check](Trial(backend(), Case(dtype=dtype)))


@pytest.mark.parametrize(
    "case",
    [
        Case(7, 1, 12, 32),
        Case(3, 3, 24, 48),
        Case(4, 2, 128, 16, torch.bfloat16),
        Case(kv_dtype=torch.uint8),
        Case(7, 1, 12, 32, kv_dtype=torch.uint8),
    ],
    ids=str,
)
def test_conforms_at_any_head_shape_and_block_size(case):
    for check in CACHE_CHECKS.values():
        check(Trial(fast_path(), case))


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "kv_dtype"), [(torch.float16, None), (torch.bfloat16, None), (torch.bfloat16, torch.uint8)], ids=str
)
def test_conforms_at_every_vector_width_that_this_processor_has(name, dtype, kv_dtype):
    if not host().has(name):
        pytest.skip(f"this processor has no {name}")
    for check in CHECKS.values():
        check(Trial(fast_path(TARGETS[name]), Case(dtype=dtype, kv_dtype=kv_dtype)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "instruction"),
    [("neon", r"fmla\s+v\d+\.4s"), ("avx2", r"vfmadd\w+.*%ymm"), ("avx512bw", r"vfmadd\w+.*%zmm")],
)
def test_compiles_to_whole_vectors_for_every_processor(name, instruction):
    target = TARGETS[name]

    def assembly(kernel, *variant):
        return jit.target_machine(target).emit_assembly(jit.optimized(kernel, target, *variant))

    for dtype in DTYPES[1:]:
        assert re.search(instruction, assembly(float_product, dtype, "silu", True))
        assert re.search(instruction, assembly(attention.attention, 64, dtype))
        assert assembly(rowwise.rotate_and_cache, 64, dtype) and assembly(embedding.embed, dtype)
    assert re.search(instruction, assembly(attention.attention, 64, torch.uint8))
    assert assembly(rowwise.rotate_and_cache, 64, torch.uint8)
    assert all(map(assembly, (rowwise.norm, draw.draw, exchange.all_reduce, pool.thread_pool)))


@pytest.mark.parametrize(("method", "check"), [("write", "write"), ("copy", "copy"), ("import_blocks", "swap")])
def test_the_suite_catches_a_cache_operation_that_does_nothing(monkeypatch, method, check):
    monkeypatch.setattr(CpuStore, method, lambda *_: None)
    with pytest.raises(AssertionError):
        CACHE_CHECKS[check](Trial(fast_path(), Case()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_of_a_product_has_the_same_bits_in_any_batch(dtype):
    trial = Trial(fast_path(), Case(dtype=dtype))
    matrix, x = trial.matrices(200, 131)[0], trial.random(150, 131)
    whole = trial.backend.linear(x, matrix)
    for rows in (1, 2, 5, 7, 33):
        assert torch.equal(trial.backend.linear(x[40 : 40 + rows], matrix), whole[40 : 40 + rows])


def test_an_item_is_taken_over_from_a_thread_that_has_lost_its_core_and_no_bit_changes():
    """Four threads share one core. The pass adds to its residual, so an item that ended twice would show."""

    def compiled(backend):
        trial = Trial(backend, Case(heads=16, kv_heads=4, dtype=torch.bfloat16))
        return functools.partial(backend.compile(two_layers(trial, 1.0)[0], 200), trial.batch([(0, 150), (300, 1)]))

    expected, cores = compiled(CpuBackend(1))().clone(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # new threads inherit it
    try:
        crowded = CpuBackend(4)
        step, threads = compiled(crowded), crowded._launcher.pool
        if not pool._has_fine_cpu_clocks():
            pytest.skip("this system's CPU clocks are too coarse to tell which thread runs")
        for _ in range(5000):
            assert torch.equal(step(), expected)
            if threads.taken_over >= 100:
                break
        assert threads.taken_over >= 100
    finally:
        os.sched_setaffinity(0, cores)
        crowded.close()


def integer_matrix(weights, bits):
    matrix = fast_path().new_quantized_matrix(*weights.shape, torch.bfloat16, False, bits)
    matrix.fill(0, weights)
    return matrix


@pytest.mark.parametrize("bits", [8, 4])
def test_a_row_of_a_quantized_product_has_the_same_bits_in_any_batch(bits):
    torch.manual_seed(0)
    matrix, x = integer_matrix(torch.randn(200, 131), bits), torch.randn(150, 131)
    whole = fast_path().linear(x, matrix)
    for rows in (1, 2, 5, 7, 33):
        assert torch.equal(fast_path().linear(x[40 : 40 + rows], matrix), whole[40 : 40 + rows])


@pytest.mark.parametrize("size", [1e-15, 1.0, 1e15])
def test_a_product_in_16_bit_integers_is_ten_times_finer_than_one_in_bfloat16(size):
    torch.manual_seed(0)
    weights, x = torch.randn(256, 640).bfloat16(), torch.randn(32, 640) * size
    x[:, 7] *= 1000  # as in a real model's residual stream
    weights[:, 300] *= 30
    exact = x.double() @ weights.double().T
    ours, theirs = fast_path().linear(x, integer_matrix(weights, 16)), x.bfloat16().double() @ weights.double().T
    assert 10 * (ours - exact).norm() < (theirs - exact).norm()


@pytest.mark.parametrize("value", [1.0, -1.0, 1.4140625, 1.9921875])
def test_a_product_in_16_bit_integers_cannot_overflow(value):
    weights = torch.full((16, 128), value)
    weights[1, 1:] = 0
    result = fast_path().linear(weights[:2].clone(), integer_matrix(weights, 16))
    assert torch.equal(result, weights[:2] @ weights.T)


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(bits, fault):
    x = torch.zeros(3, 70)
    x[1, 69] = fault
    result = fast_path().linear(x, integer_matrix(torch.ones(20, 70), bits))
    assert not result[1].isfinite().any() and not result[::2].any()


def test_damaged_machine_code_on_disk_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFERRY_CACHE_DIR", str(tmp_path))
    jit.load.__wrapped__(rowwise.norm, host())
    (path,) = (tmp_path / "kernels").iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-100] + bytes(100))
    assert jit.load.__wrapped__(rowwise.norm, host()).entry
    assert path.read_bytes() == whole


def spills(kernel, target, form, instruction):
    """How many inner loops are full of the instruction, and their lines that move a vector to or from the stack."""
    module = jit.optimized(kernel, target, form, "silu", True)
    tile = jit.target_machine(target).emit_assembly(module).partition("\nrun:")[0]
    bodies = re.findall(r"\n(\.LBB\w+):((?:(?!\n\.LBB).)*?)\n\t(?:j|b\.)\w+\t\1\n", tile, re.S)
    loops = [body for _, body in bodies if len(re.findall(instruction, body)) >= 16]
    return len(loops), [line for body in loops for line in re.findall(r"[yz]mm.*\(%rsp\)|\sq\d+.*\[sp", body)]


@pytest.mark.parametrize("name", ["avx2", "avx512bw", "neon"])
def test_the_products_inner_loops_keep_their_sums_in_registers(name):
    loops, lines = spills(float_product, TARGETS[name], torch.bfloat16, "vfmadd|fmla")
    assert loops >= 5 and lines == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bits", "instruction"),
    [
        ("avx2", 16, r"vpmaddwd.*%ymm"),
        ("avxvnni", 16, r"vpdpwssds.*%ymm"),
        ("avx512vnni", 16, r"vpdpwssds.*%zmm"),
    ],
)
def test_the_integer_products_inner_loops_keep_their_sums_in_registers(name, bits, instruction):
    loops, lines = spills(scaled_product, TARGETS[name], Coding.of(TARGETS[name], bits), instruction)
    assert loops >= 5 and lines == []


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("name", "instruction"),
    [("avxvnni", r"vpdpbusd.*%ymm"), ("dotprod", r"sdot\s+v\d+\.4s"), ("neon", r"mla\s+v\d+\.4s")],
)
def test_quantized_products_compile_to_the_dot_products_of_other_processors(name, instruction, bits):
    target, coding = TARGETS[name], Coding.of(TARGETS[name], bits)
    emit = jit.target_machine(target).emit_assembly
    assert re.search(instruction, emit(jit.optimized(scaled_product, target, coding, None, False)))
    assert all(emit(jit.optimized(kernel, target, coding)) for kernel in (round_inputs, embedding.embed))
