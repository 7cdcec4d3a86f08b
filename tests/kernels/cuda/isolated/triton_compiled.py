"""Our Triton kernels through the real compiler, with the arguments that the back end gives them. None is run."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvferry.kernels.conformance import Case, Trial
from kvferry.kernels.cuda.attention.triton import TritonAttention
from kvferry.kernels.operands import AttentionLayer, Draw, Norm
from support.gpu import simulated

SMALLEST_SHARED_MEMORY = 99 << 10  # for one block, at capabilities 8.6, 8.9 and 12.0
GEMMA_27B = Case(32, 16, 128)


@pytest.fixture
def compile_for(monkeypatch):
    """Returns the kernels that have been compiled so far, by their hashes."""

    def aim(capability):
        driver = SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(driver)
        compiled, run = {}, triton.JITFunction.run

        def compile_only(function, *args, warmup, **kwargs):
            kernel = run(function, *args, warmup=True, **kwargs)
            compiled[kernel.hash] = kernel

        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        return compiled

    return aim


def attend(case, batches, **layer):
    trial = Trial(simulated(TritonAttention, ("fused",)), case)
    backend, layer = trial.backend, AttentionLayer(1, 1, case.heads, 0.1, **layer)
    store = backend.new_store(trial.shape, 2)
    for spans in batches:
        batch = trial.batch(spans)
        qkv = torch.zeros(batch.rows, (case.heads + 2 * case.kv_heads) * case.head_dim, dtype=case.dtype)
        backend.attention(backend.rotate_and_cache(qkv, store, layer, batch), store, layer, batch)
    return trial


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(compile_for, capability, dtype):
    compiled, norm = compile_for(capability), Norm(torch.ones(128), 1e-6)
    layer = {"soft_cap": 50.0, "rotary": torch.zeros(99, 2, 64), "query_norm": norm, "key_norm": norm}
    trial = attend(replace(GEMMA_27B, dtype=dtype), [[(9, 40)], [(70, 1)]], **layer)
    backend, x = trial.backend, torch.zeros(2, 4608, dtype=dtype)
    backend.norm(x, Norm(torch.ones(4608), 1e-6), add_to=x.clone())
    backend.norm(x, Norm(torch.ones(4608), 1e-6, True, torch.ones(4608)))
    for activation in ("silu", "gelu", "gelu_tanh", "relu", None):
        matrix = backend.new_matrix(16, 4608, dtype, gated=activation != "relu")
        backend.linear(x, matrix, activation=activation, soft_cap=None if activation else 30.0)
    backend.draw(torch.zeros(1, 256_000), [Draw(0, 1.0)])

    kernels = list(compiled.values())
    assert {each.name for each in kernels} == {"attend", "merge", "rotate_and_cache", "norm", "activate", "sample"}
    assert all(each.asm["cubin"] and f".target sm_{capability}" in each.asm["ptx"] for each in kernels)
    for kernel in (each for each in kernels if each.name == "attend"):
        assert ("mma" in kernel.asm["ptx"]) == (dtype != torch.float32), "16-bit products belong on tensor cores"


@pytest.mark.parametrize(
    "case", [Case(8, 1, 64), Case(32, 8, 128), Case(8, 4, 256), Case(8, 4, 256, kv_dtype=torch.float32)], ids=str
)
def test_the_tiles_fit_the_smallest_shared_memory(compile_for, case):
    compiled = compile_for(86)
    attend(replace(case, dtype=torch.bfloat16), [[(9, 40)], [(70, 1)]])
    assert 0 < max(kernel.metadata.shared for kernel in compiled.values()) <= SMALLEST_SHARED_MEMORY


def test_no_batch_needs_a_kernel_that_a_first_prefill_and_decode_did_not(compile_for):
    compiled, case = compile_for(90), replace(GEMMA_27B, dtype=torch.bfloat16)
    attend(case, [[(0, 5)], [(5, 1)]], soft_cap=50.0)
    at_start = set(compiled)
    prefix_hits = [[(32, 16)], [(16, 2), (0, 1), (99, 33)], [(0, 512)]]
    for window in (1, 16, 4095):
        attend(case, [*prefix_hits, *([(3, 1)] * count for count in (1, 3, 16, 33))], soft_cap=50.0, window=window)
    assert set(compiled) == at_start
