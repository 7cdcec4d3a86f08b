"""Our Triton kernels through the real compiler, with the arguments that the back end gives them. None is run."""

import re
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvferry.kernels.adapters import AdapterShape
from kvferry.kernels.conformance import Case, Trial
from kvferry.kernels.contract import PackedShape
from kvferry.kernels.cuda.attention.triton import TritonAttention
from kvferry.kernels.operands import FP8, AttentionLayer, Clamp, DeltaLayer, Draw, Norm, Routing, StateShape
from kvferry.kernels.packing import SAMPLES
from support.gpu import FASTEST, INVARIANT, RELEASED, TRITON, simulated

SMALLEST_SHARED_MEMORY = 99 << 10  # for one block, at capabilities 8.6, 8.9 and 12.0
HOPPER_SHARED_MEMORY = 227 << 10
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


def spilled_bytes(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def lean(compiled, folder, shared=SMALLEST_SHARED_MEMORY):
    """The kernels, once they are known to spill no registers and to fit this much shared memory."""
    kernels = list(compiled.values())
    assert [each.name for each in kernels if spilled_bytes(each, folder)] == []
    assert [each.name for each in kernels if each.metadata.shared > shared] == []
    return kernels


def opened(options):
    capability = divmod(triton.runtime.driver.active.get_current_device(), 10)
    unfit = {option.name for option in TRITON.options if capability < option.oldest}
    backend = simulated(TritonAttention, set(options) - unfit)
    backend.streams.capability = capability
    return backend


def attend(case, batches, options=RELEASED, **layer):
    trial = Trial(opened(options), case)
    backend, layer = trial.backend, AttentionLayer(1, 1, case.heads, 0.1, **layer)
    store = backend.new_store(trial.shape, 2)
    for spans in batches:
        batch = trial.batch(spans)
        qkv = torch.zeros(batch.rows, (case.heads + 2 * case.kv_heads) * case.head_dim, dtype=case.dtype)
        backend.attention(backend.rotate_and_cache(qkv, store, layer, batch), store, layer, batch)
    return trial


@pytest.mark.parametrize(
    ("capability", "dtype"), [(80, torch.float16), (80, torch.float32), (90, torch.bfloat16)], ids=str
)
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


@pytest.mark.parametrize("capability", [80, 90])
def test_the_later_kernels_compile_and_spill_no_registers(compile_for, tmp_path, capability):
    compiled, dtype = compile_for(capability), torch.bfloat16

    def zeros(*size):
        return torch.zeros(size, dtype=dtype)

    norm = Norm(torch.ones(512), 1e-6)
    gemma_4 = {"rotary": torch.zeros(99, 2, 64), "query_norm": norm, "key_norm": norm, "value_norm": norm}
    attend(replace(GEMMA_27B, dtype=dtype), [[(9, 40)], [(3, 1)] * 4], FASTEST, soft_cap=50.0)
    attend(replace(GEMMA_27B, dtype=dtype), [[(9, 40)]], INVARIANT, soft_cap=50.0)
    attend(Case(64, 8, 64, dtype=dtype), [[(9, 40)]], FASTEST, sinks=torch.zeros(64), shared_kv=True)
    attend(Case(24, 4, 256, dtype=dtype), [[(9, 40)]], FASTEST)
    trial = attend(Case(16, 2, 512, dtype=dtype, features=("delta_net",)), [[(9, 40)]], FASTEST, **gemma_4)

    backend, shape = trial.backend, StateShape(2, 16, 48, 128, 128, 4)
    layer = DeltaLayer(1, torch.zeros(4, 10_240), torch.zeros(48), torch.zeros(48), norm)
    states = backend.new_state_store(shape, 1)
    backend.delta_net(zeros(3, sum(shape.projected_widths)), states, layer, trial.batch([(0, 3)]))
    up, down = backend.new_matrix_stack(32, 192, 576, dtype, True), backend.new_matrix_stack(32, 576, 192, dtype)
    for rows in (1, 200, 600):
        backend.experts(zeros(rows, 576), zeros(rows, 32), up, down, Routing(4, Clamp(7.0, 1.702)), zeros(rows, 576))
    backend.norm_add_norm(zeros(2, 4608), norm, zeros(2, 4608), norm)
    backend.multiply(zeros(2, 64), zeros(2, 1), sigmoid=True)
    backend.draw(torch.zeros(1, 256_000), [Draw(0, 1.0, top_p=0.9)])
    opened(INVARIANT).linear(zeros(200, 576), backend.new_matrix(1000, 576, dtype), add_to=zeros(200, 1000))

    kernels = lean(compiled, tmp_path)
    assert {each.name for each in kernels} == {
        *("attend", "merge_listed", "rotate_and_cache", "add_and_norm", "multiply", "sample", "redraw"),
        *("convolve", "recur", "finish", "route", "group", "multiply_tiles", "combine"),
    }
    assert all("mma" in each.asm["ptx"] for each in kernels if each.name in ("attend", "multiply_tiles"))


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_of_an_fp8_cache_compile_and_spill_no_registers(compile_for, tmp_path, capability):
    compiled = compile_for(capability)
    attend(Case(32, 8, 128, dtype=torch.bfloat16, kv_dtype=FP8), [[(9, 40)]], FASTEST)
    assert {each.name for each in lean(compiled, tmp_path)} == {"attend", "merge_listed", "rotate_and_cache"}
    converts = {"e4m3" in each.asm["ptx"] for each in compiled.values() if each.name == "attend"}
    assert converts == {capability == 90}


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_of_packed_weights_and_lora_compile_and_spill_no_registers(compile_for, tmp_path, capability):
    """Each way to widen a code is in one of them, and each size of tile where its registers are scarcest."""
    compiled, backend, dtype = compile_for(capability), opened(FASTEST), torch.bfloat16
    backend.streams.multiprocessors = 132  # so that few rows split the columns

    def shape(name, outputs, inputs, gated=False):
        return PackedShape(outputs, inputs, dtype, gated, SAMPLES[name], inputs)

    for name, rows in (("fp8", 1024), ("fp8_blocks", 1024), ("awq", 1024), ("nvfp4", 1), ("int8", 40)):
        x = torch.empty(rows, 1024, dtype=dtype)
        backend.linear(x, backend.new_packed_matrix(shape(name, 4096, 1024)), add_to=x.new_empty(rows, 4096))
    up = backend.new_packed_stack(4, shape("gptq_ordered", 192, 576, gated=True))
    down, x = backend.new_packed_stack(4, shape("mxfp4", 576, 192)), torch.empty(200, 576, dtype=dtype)
    backend.experts(x, x.new_empty(200, 4), up, down, Routing(2, Clamp(7.0, 1.702)))
    matrix, batch = backend.new_matrix(384, 8192, dtype), Trial(backend, Case(features=("lora",))).batch([(0, 3)])
    matrix.adapters = backend.new_adapters(matrix, AdapterShape(8, 64, (256, 64, 64), 8192))
    backend.project(x.new_empty(3, 8192), matrix, batch)

    kernels = lean(compiled, tmp_path, HOPPER_SHARED_MEMORY if capability == 90 else SMALLEST_SHARED_MEMORY)
    assert {each.name for each in kernels} - {"route", "group", "activate", "combine"} == {
        *("multiply_packed", "sum_parts", "gather_columns", "shrink", "expand"),
        *(["round_to_fp8"] if capability == 90 else []),
    }
    products = [each.asm["ptx"] for each in kernels if each.name == "multiply_packed"]
    assert all(("wgmma" if capability == 90 else "mma.sync") in each for each in products)
    assert sum("f32.e4m3.e4m3" in each for each in products) == (2 if capability == 90 else 0)


@pytest.mark.parametrize("case", [Case(32, 8, 128), Case(8, 4, 256, kv_dtype=torch.float32)], ids=str)
def test_the_tiles_fit_the_smallest_shared_memory(compile_for, case):
    compiled = compile_for(86)
    attend(replace(case, dtype=torch.bfloat16), [[(9, 40)], [(70, 1)]])
    assert 0 < max(kernel.metadata.shared for kernel in compiled.values()) <= SMALLEST_SHARED_MEMORY


@pytest.mark.parametrize("options", [RELEASED, FASTEST, INVARIANT], ids=["released", "fastest", "invariant"])
def test_no_batch_needs_a_kernel_that_the_profile_run_did_not(compile_for, options):
    compiled, case = compile_for(90), replace(GEMMA_27B, dtype=torch.bfloat16)
    attend(case, [[(0, 5)], [(5, 1)], [(3, 1)] * 33], options, soft_cap=50.0)
    at_start = set(compiled)
    prefix_hits = [[(32, 16)], [(16, 2), (0, 1), (99, 33)], [(0, 512)]]
    for window in (1, 16, 4095):
        decodes = [[(3, 1)] * count for count in (1, 3, 16, 33)]
        attend(case, [*prefix_hits, *decodes], options, soft_cap=50.0, window=window)
    assert set(compiled) == at_start
