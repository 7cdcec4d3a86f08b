"""The memory that a quantized checkpoint's weights take on the CPU fast path, beside its file. Linux only."""

import os
import time
from pathlib import Path

import psutil

from kvferry.kernels.host import cache_folder
from peers.models import LARGER
from trials.footprint import MB, in_fresh_process, peak_memory

PRESETS = ("FP8_DYNAMIC", "W4A16", "NVFP4A16")


def compare(model: str = LARGER) -> None:
    for preset in PRESETS:
        folder = in_fresh_process(checkpoint, model, preset)
        _report(f"{model} in {preset}", (folder / "model.safetensors").stat().st_size, "its file", str(folder), None)
    size = (checkpoint(model, PRESETS[0]) / "model.safetensors").stat().st_size
    _report(f"{model} with quantization: fp8", size, "the FP8 file", model, "fp8")


def checkpoint(model: str, preset: str) -> Path:
    """It is written once, and kept in kvferry's cache folder."""
    from trials.compress import compress, scheme_of

    folder = cache_folder() / "quantized" / f"{Path(model).name}-{preset}"
    if not folder.exists():
        compress(model, scheme_of(preset), Path(f"{folder}.partial")).rename(folder)
    return folder


def _report(label: str, size: int, of_what: str, model: str, quantization: str | None) -> None:
    held, peak, planned, seconds = in_fresh_process(_load, model, quantization)
    print(
        f"{label}: {held / MB:,.0f} MB, {held / size:.2f} times {of_what} of {size / MB:,.0f} MB; "
        f"peak while loading {peak / MB:,.0f} MB ({peak / size:.2f}); planned {planned / MB:,.0f} MB; {seconds:.0f} s.",
        flush=True,
    )


def _load(model: str, quantization: str | None) -> tuple[int, int, int, float]:
    """How far loading raises the process's resident memory, at its end and at its peak; the plan; and its time."""
    from kvferry.engine import EngineSettings
    from kvferry.engine.loading.loader import load_weights
    from kvferry.engine.loading.resolved import ResolvedConfig
    from kvferry.kernels.contract import Placement
    from kvferry.kernels.cpu.backend import open_backend

    resolved = ResolvedConfig.of(model, EngineSettings.parse({"device": "cpu", "quantization": quantization}))
    backend, process = open_backend(Placement()), psutil.Process()
    before, started = process.memory_info().rss, time.perf_counter()
    weights = load_weights(resolved, resolved.shards[0], backend)
    held, seconds = process.memory_info().rss - before, time.perf_counter() - started
    del weights
    backend.close()
    return held, peak_memory(os.getpid()) - before, resolved.weight_bytes[0], seconds
