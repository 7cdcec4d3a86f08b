import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest

from kvferry.deployments.cli import main
from kvferry.deployments.commands import doctor
from kvferry.kernels import nvml, registry
from kvferry.kernels.registry import OPERATIONS, Gpu
from kvferry.kernels.selftest.process import Failure
from support import plugins
from support.models import tiny, tiny_chat_model
from support.servers import launched

TESTS = str(Path(__file__).parents[1])


@pytest.fixture(autouse=True)
def own_verdicts(tmp_path, monkeypatch):
    """The doctor forgets the verdicts, which other tests would have to earn again."""
    monkeypatch.setattr(doctor.verdicts, "cache_folder", lambda: tmp_path)


def by_name(report, device="cpu"):
    return {each["name"]: each for each in report["backends"] if each["device"] == device}


@pytest.mark.slow
def test_the_json_has_every_back_end_by_operation(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(plugins.register(tmp_path / "site", "ABORTS"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    on_cpu, on_gpu = by_name(report), by_name(report, "cuda")
    for name in ("cpu", "reference"):
        assert (on_cpu[name]["status"], on_cpu[name]["reason"]) == ("passed", None)
        assert on_cpu[name]["operations"] == dict.fromkeys(OPERATIONS, True)
    assert on_cpu["aborts"]["status"] == "failed" and "LLVM ERROR" in on_cpu["aborts"]["reason"]
    assert on_cpu["aborts"]["operations"] == {operation: operation != "prefix_prefill" for operation in OPERATIONS}
    assert list(on_gpu) == ["flash-attn-4", "flash-attn", "flashinfer", "triton", "xformers", "reference"]
    assert {each["status"] for each in on_gpu.values()} == {"unavailable"}
    assert "pip install -c constraints.txt '.[flashinfer]'" in on_gpu["flashinfer"]["reason"]
    assert report["versions"]["torch"] == registry.installed("torch") and report["cpu"]["cores"] >= 1


@pytest.mark.parametrize(
    ("body", "said"),
    [("raise ImportError('libcudnn.so.9 is missing')", "libcudnn"), ("import os; os.abort()", "Abort")],
)
def test_it_runs_when_no_library_can_be_imported(tmp_path, body, said):
    for library in ("torch", "ray", "transformers", "triton", "llvmlite", "numpy"):
        (tmp_path / f"{library}.py").write_text(body)
    (tmp_path / "pynvml.py").write_text("raise OSError('broken')")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "KVFERRY_CACHE_DIR": str(tmp_path)}
    command = [Path(sys.executable).with_name("kvferry"), "doctor", "some/model"]
    run = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (1, "")
    assert re.search(rf"^cpu +cpu +failed +FAILED.*\n +loading it .*{said}", run.stdout, re.M)
    assert "nvidia-ml-py can't be imported" in run.stdout and "some/model can't be read" in run.stdout


def test_with_a_model_and_a_gpu_it_tests_what_a_replica_would(monkeypatch, capsys):
    tests = []

    def first_failure(test):
        tests.append(test)
        return Failure("capture", "hung for 120 s") if "graphs" in test.options else None

    monkeypatch.setattr(doctor, "first_failure", first_failure)
    monkeypatch.setattr(doctor, "_first_gpu", lambda: (Gpu("A100", (8, 0), 80 << 30), None, "13.0"))
    monkeypatch.setattr(registry, "installed", lambda _: "1.0")
    assert main(["doctor", str(tiny("gemma2")), "--device", "cuda", "--dtype", "bfloat16", "--block-size", "32"]) == 0
    masks = ((False, True), (True, True))
    assert {test.needs for test in tests} == {registry.Needs(6, 3, 16, 32, "bfloat16", "bfloat16", masks)}
    table = capsys.readouterr().out
    assert re.search(
        r"triton +cuda +passed( +ok){6}\n +with fused, fused_residual, fused_top_p, head_graphs, work_lists\n"
        r" +the speed-up 'graphs' failed its self-test: capture hung for 120 s; "
        r"the speed-up 'mixed_graphs' needs 'graphs', which is off",
        table,
    )
    assert re.search(r"xformers +cuda +unavailable.*\n +it has no soft cap", table)


def test_the_real_nvidia_ml_py_reads_a_driver(monkeypatch):
    """The driver's library is a stand-in, which has these C functions and no others."""

    def gives(*values):
        def function(*arguments):
            outputs = [getattr(each, "_obj", each) for each in arguments if not isinstance(each, ctypes.c_uint)]
            for output, value in zip(outputs[-len(values) :], values, strict=False):
                setattr(output, "total" if hasattr(output, "total") else "value", value)
            return pynvml.NVML_SUCCESS

        return function

    class Driver:
        nvmlInitWithFlags = nvmlShutdown = nvmlDeviceGetHandleByIndex_v2 = staticmethod(gives())
        nvmlDeviceGetCount_v2 = staticmethod(gives(2))
        nvmlDeviceGetName = staticmethod(gives(b"Tesla T4"))
        nvmlDeviceGetCudaComputeCapability = staticmethod(gives(7, 5))
        nvmlDeviceGetMemoryInfo = staticmethod(gives(15 << 30))
        nvmlSystemGetDriverVersion = staticmethod(gives(b"550.54"))

    monkeypatch.setattr(pynvml, "nvmlLib", Driver)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    assert nvml.list_gpus() == [Gpu("Tesla T4", (7, 5), 15 << 30, "550.54")] * 2
    report = doctor._surroundings() | {"model": None, "model_problem": None, "cuda_version": None}
    assert "GPU 1     Tesla T4, compute capability 7.5, 15GiB, driver 550.54" in doctor._header(report)


@pytest.mark.slow
@pytest.mark.extended
def test_the_server_starts_past_every_broken_kernel_and_serves_cached_prefixes(tmp_path):
    site = plugins.register(tmp_path / "site", *plugins.COMPLAINTS)
    env = {"PYTHONPATH": os.pathsep.join([site, TESTS]), "KVFERRY_CACHE_DIR": str(tmp_path)}
    with launched(tiny_chat_model("llama"), "--kv-cache-size", "8MiB", env=env) as server:
        body = {"prompt": list(range(3, 43)), "max_tokens": 4, "temperature": 0}
        cold, warm = (server.http.post("/v1/completions", json=body).raise_for_status().json() for _ in range(2))
        assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
        assert warm["choices"] == cold["choices"]
        log = server.process.log()
        assert [len(re.findall(complaint, log)) for complaint in plugins.COMPLAINTS.values()] == [1] * 5
        assert "Using the back end 'cpu'" in log
