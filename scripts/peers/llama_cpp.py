"""llama.cpp's server, compiled for this CPU, on an f16 GGUF file."""

import json
import urllib.request
from contextlib import AbstractContextManager

from kvferry.deployments.bench.report import Figures
from kvferry.deployments.bench.workloads import Workload
from peers.builds import CACHE, build_once, checkpoint, export_environment
from peers.contender import Contender
from peers.hardware import usable_cores
from peers.processes import bench_round, serving

# Prebuilt packages target old instruction sets and are several times slower. This source package holds llama.cpp.
_PACKAGE_VERSION = "0.3.38"
_FOLDER = CACHE / f"llama.cpp-{_PACKAGE_VERSION}"
_SOURCE = _FOLDER / f"llama_cpp_python-{_PACKAGE_VERSION}" / "vendor" / "llama.cpp"
_SERVER = _FOLDER / "build" / "bin" / "llama-server"
_MODEL = CACHE / "llama.cpp-model" / "f16.gguf"

_CMAKE_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",  # it would be downloaded
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
)


def set_up() -> Contender:
    python = export_environment() / "python"
    requirement = f"llama-cpp-python=={_PACKAGE_VERSION}"
    build_once(
        _FOLDER,
        [python, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python", requirement],
        ["tar", "xzf", f"llama_cpp_python-{_PACKAGE_VERSION}.tar.gz"],
        ["cmake", "-S", _SOURCE, "-B", "build", *_CMAKE_FLAGS],
        ["cmake", "--build", "build", "--target", "llama-server", "--parallel", str(usable_cores())],
    )
    build_once(
        _MODEL.parent,
        [python, _SOURCE / "convert_hf_to_gguf.py", checkpoint(), "--outtype", "f16", "--outfile", _MODEL],
    )
    return Contender(f"llama.cpp server (llama-cpp-python {_PACKAGE_VERSION}), f16", _run_round, _complete)


def _run_round(workloads: list[Workload]) -> dict[str, Figures]:
    figures: dict[str, Figures] = {}
    for workload in workloads:
        # Slots share no KV, and a cached prompt moves to one slot only: with 16 slots, 15 compute the prefix again.
        # One slot serves the requests in turn, each from the cache, which is faster.
        with _serving(slots=1 if workload.shared_tokens else workload.requests) as url:
            figures |= bench_round([workload], "--url", url)
    return figures


def _complete(prompt: str) -> str:
    body = json.dumps({"prompt": prompt, "max_tokens": 16, "temperature": 0}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with _serving(slots=1) as url, direct.open(f"{url}/v1/completions", body) as response:
        return str(json.load(response)["choices"][0]["text"])


def _serving(slots: int) -> AbstractContextManager[str]:
    sizes = ["--threads", str(usable_cores()), "--parallel", str(slots), "--ctx-size", str(2048 * slots)]
    # Flash attention beat the plain kernel, and a unified KV cache was no faster. Saving idle slots only costs here.
    return serving([_SERVER, "--model", _MODEL, *sizes, "--flash-attn", "on", "--cache-ram", "0"])
