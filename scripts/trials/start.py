"""How long a start takes once the kernels, the self-test's verdict and the model's files are cached."""

import importlib
import time
from statistics import median

from kvferry.deployments.bench.command import DEFAULT_MODEL
from trials.footprint import in_fresh_process
from trials.servers import served

ROUNDS = 3


def second_start() -> None:
    """Each first round is left out."""
    in_process = [in_fresh_process(_llm) for _ in range(1 + ROUNDS)][1:]
    print(f"LLM: {median(in_process):.1f} s from the import of torch and transformers to a first token.")
    print(f"kvferry serve: {median([_server() for _ in range(1 + ROUNDS)][1:]):.1f} s to a healthy server.")


def _llm() -> float:
    for name in ("torch", "transformers"):
        importlib.import_module(name)
    start = time.perf_counter()
    from kvferry.engine import LLM, SamplingParams

    LLM(DEFAULT_MODEL).generate("Hello", SamplingParams(max_tokens=1), use_tqdm=False)
    return time.perf_counter() - start


def _server() -> float:
    start = time.perf_counter()
    with served(model=DEFAULT_MODEL):
        return time.perf_counter() - start
