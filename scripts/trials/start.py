"""How long a start takes once the kernels, the self-test's verdict and the model's files are cached."""

import contextlib
import importlib
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from statistics import median

import psutil

from kvferry.deployments.bench.command import DEFAULT_MODEL
from peers.processes import serving
from trials.footprint import in_fresh_process
from trials.servers import served

ROUNDS = 3
SETTLING_SECONDS, IDLE_SECONDS = 2, 10


def second_start() -> None:
    """Each first round is left out."""
    in_process = [in_fresh_process(_llm) for _ in range(1 + ROUNDS)][1:]
    print(f"LLM: {median(in_process):.1f} s from the import of torch and transformers to a first token.")
    bare, ours = partial(serving, [sys.executable, "-m", "trials.bare_app"]), partial(served, model=DEFAULT_MODEL)
    rounds = [(*_server(bare), *_server(ours)) for _ in range(1 + ROUNDS)][1:]
    bare_seconds, bare_cores, seconds, cores = map(median, zip(*rounds, strict=True))
    print(f"A bare Serve application: {bare_seconds:.1f} s to healthy, and then {bare_cores:.2f} of a core.")
    print(f"kvferry serve: {seconds:.1f} s ({seconds / bare_seconds:.2f}x), and then {cores:.2f} of a core.")


def _llm() -> float:
    for name in ("torch", "transformers"):
        importlib.import_module(name)
    start = time.perf_counter()
    from kvferry.engine import LLM, SamplingParams

    LLM(DEFAULT_MODEL).generate("Hello", SamplingParams(max_tokens=1), use_tqdm=False)
    return time.perf_counter() - start


def _server(started: Callable[[], AbstractContextManager[object]]) -> tuple[float, float]:
    start = time.perf_counter()
    with started():
        seconds = time.perf_counter() - start
        time.sleep(SETTLING_SECONDS)
        before = _cpu_seconds()
        time.sleep(IDLE_SECONDS)
        return seconds, sum(used - before.get(pid, 0) for pid, used in _cpu_seconds().items()) / IDLE_SECONDS


def _cpu_seconds() -> dict[int, float]:
    used = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            used[process.pid] = sum(process.cpu_times()[:2])
    return used
