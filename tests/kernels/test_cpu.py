import functools
import re

import pytest
import torch

from kvferry.kernels.conformance import CACHE_CHECKS, COMPUTE_CHECKS, Case, Trial
from kvferry.kernels.cpu import attention, draw, exchange, jit, linear, pool, rowwise
from kvferry.kernels.cpu.backend import CpuBackend
from kvferry.kernels.cpu.store import CpuStore
from kvferry.kernels.cpu.target import Target, host
from kvferry.kernels.reference.backend import ReferenceBackend

CHECKS = CACHE_CHECKS | COMPUTE_CHECKS
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "sse2": Target(X86, "x86-64", "+sse2"),
    "avx2": Target(X86, "haswell", "+avx2,+fma,+f16c"),
    "avx512f": Target(X86, "skylake-avx512", "+avx2,+fma,+f16c,+avx512f"),
    "neon": Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
}


@functools.cache
def fast_path(target=None):
    return CpuBackend(threads=2, target=target)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", [fast_path, ReferenceBackend])
def test_conforms(backend, dtype, check):
    CHECKS[check](Trial(backend(), Case(dtype=dtype)))


@pytest.mark.parametrize("case", [Case(7, 1, 12, 32), Case(3, 3, 24, 48), Case(4, 2, 128, 16, torch.bfloat16)], ids=str)
def test_conforms_at_any_head_shape_and_block_size(case):
    for check in CACHE_CHECKS.values():
        check(Trial(fast_path(), case))


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_conforms_at_every_vector_width_that_this_processor_has(name, dtype):
    if not host().has(name):
        pytest.skip(f"this processor has no {name}")
    for check in CHECKS.values():
        check(Trial(fast_path(TARGETS[name]), Case(dtype=dtype)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "instruction"),
    [("neon", r"fmla\s+v\d+\.4s"), ("avx2", r"vfmadd\w+.*%ymm"), ("avx512f", r"vfmadd\w+.*%zmm")],
)
def test_compiles_to_whole_vectors_for_every_processor(name, instruction):
    target = TARGETS[name]

    def assembly(kernel, *variant):
        return jit.target_machine(target).emit_assembly(jit.optimized(kernel, target, *variant))

    for dtype in DTYPES[1:]:
        assert re.search(instruction, assembly(linear.linear, dtype, "silu", True))
        assert re.search(instruction, assembly(attention.attention, 64, dtype))
        assert assembly(rowwise.rotate_and_cache, 64, dtype) and assembly(rowwise.embed, dtype)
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


def test_damaged_machine_code_on_disk_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFERRY_CACHE_DIR", str(tmp_path))
    jit.load.__wrapped__(rowwise.norm, host())
    (path,) = (tmp_path / "kernels").iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-100] + bytes(100))
    assert jit.load.__wrapped__(rowwise.norm, host()).entry
    assert path.read_bytes() == whole


@pytest.mark.parametrize("name", ["avx2", "avx512f", "neon"])
def test_the_products_inner_loops_keep_their_sums_in_registers(name):
    target = TARGETS[name]
    module = jit.optimized(linear.linear, target, torch.bfloat16, "silu", True)
    tile = jit.target_machine(target).emit_assembly(module).partition("\nrun:")[0]
    bodies = re.findall(r"\n(\.LBB\w+):((?:(?!\n\.LBB).)*?)\n\t(?:j|b\.)\w+\t\1\n", tile, re.S)
    loops = [body for _, body in bodies if len(re.findall("vfmadd|fmla", body)) >= 16]
    assert len(loops) >= 5
    assert [line for body in loops for line in re.findall(r"[yz]mm.*\(%rsp\)|\sq\d+.*\[sp", body)] == []
