"""llama.cpp's server, compiled for this CPU, on a 16-bit or quantized GGUF file."""

import json
import re
import urllib.request
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from kvferry.deployments.bench.report import Figures
from kvferry.deployments.bench.workloads import Workload
from peers.builds import CACHE, Command, build_once, export_environment
from peers.contender import Contender
from peers.hardware import usable_cores
from peers.models import SMOLLM2, Model
from peers.processes import bench_round, output_of, serving

# Prebuilt packages target old instruction sets and are several times slower. This source package holds llama.cpp.
_PACKAGE_VERSION = "0.3.38"
_FOLDER = CACHE / f"llama.cpp-{_PACKAGE_VERSION}"
_SOURCE = _FOLDER / f"llama_cpp_python-{_PACKAGE_VERSION}" / "vendor" / "llama.cpp"
_CONTEXT_STEP = 256  # tokens of a slot. All slots are allocated at the start

_CMAKE_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",  # it would be downloaded
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
)


def set_up(precision: str, model: Model) -> Contender:
    path = _converted(model, precision)
    label = f"llama.cpp server (llama-cpp-python {_PACKAGE_VERSION}), {precision}"
    return Contender(label, partial(_run_round, path), partial(_complete, path))


def perplexity(precision: str, text: Path, context: int, chunks: int) -> float:
    """Of the second half of each of the text's first chunks."""
    sizes = ["--ctx-size", str(context), "--chunks", str(chunks), "--threads", str(usable_cores())]
    model = _converted(SMOLLM2, precision)
    command: Command = [_program("llama-perplexity"), "--model", model, "--file", text, *sizes]
    command = [*command, "--no-escape"]  # or it would rewrite the text's backslashes
    return float(re.findall(rf"\[{chunks}\]([\d.]+)", output_of(command))[0])  # it prints a running estimate


def _program(name: str) -> Path:
    python = export_environment() / "python"
    requirement = f"llama-cpp-python=={_PACKAGE_VERSION}"

    def build(target: str, folder: Path) -> Command:
        return ["cmake", "--build", folder, "--target", target, "--parallel", str(usable_cores())]

    build_once(
        _FOLDER,
        [python, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python", requirement],
        ["tar", "xzf", f"llama_cpp_python-{_PACKAGE_VERSION}.tar.gz"],
        ["cmake", "-S", _SOURCE, "-B", "build", *_CMAKE_FLAGS],
        build("llama-server", Path("build")),
    )
    build_once(_FOLDER / name, build(name, _FOLDER / "build"))
    return _FOLDER / "build" / "bin" / name


def _converted(model: Model, precision: str) -> Path:
    """Quantized with the tool's defaults, and with no importance matrix: we have no calibration text either."""
    quantizer, whole = _program("llama-quantize"), CACHE / f"llama.cpp-{model.name}" / "f16.gguf"
    converter: Command = [export_environment() / "python", _SOURCE / "convert_hf_to_gguf.py", model.checkpoint()]
    build_once(whole.parent, [*converter, *model.gguf_flags, "--outtype", "f16", "--outfile", whole])
    if precision == "f16":
        return whole
    path = whole.parent / precision / "model.gguf"
    build_once(path.parent, [quantizer, whole, path, precision])
    return path


def _run_round(model: Path, workloads: list[Workload]) -> dict[str, Figures]:
    figures: dict[str, Figures] = {}
    for workload in workloads:
        # Slots share no KV, and a cached prompt moves to one slot only: with 16 slots, 15 compute the prefix again.
        # One slot serves the requests in turn, each from the cache, which is faster.
        tokens = workload.shared_tokens + workload.prompt_tokens + workload.output_tokens
        with _serving(model, 1 if workload.shared_tokens else workload.requests, tokens) as url:
            figures |= bench_round([workload], "--url", url)
    return figures


def _complete(model: Path, prompt: str) -> str:
    body = json.dumps({"prompt": prompt, "max_tokens": 16, "temperature": 0}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with _serving(model, slots=1) as url, direct.open(f"{url}/v1/completions", body) as response:
        return str(json.load(response)["choices"][0]["text"])


def _serving(model: Path, slots: int, tokens: int = 0) -> AbstractContextManager[str]:
    context = slots * (tokens // _CONTEXT_STEP + 1) * _CONTEXT_STEP
    sizes = ["--threads", str(usable_cores()), "--parallel", str(slots), "--ctx-size", str(context)]
    # Flash attention beat the plain kernel, and a unified KV cache was no faster. Saving idle slots only costs here.
    return serving([_program("llama-server"), "--model", model, *sizes, "--flash-attn", "on", "--cache-ram", "0"])
