"""Ten times the reference load: 320 requests at once, and a prompt of 8,000 tokens."""

import os
from dataclasses import replace
from statistics import median
from typing import TYPE_CHECKING

from kvferry.deployments.bench.command import DEFAULT_MODEL
from kvferry.deployments.bench.workloads import WORKLOADS, Round, Workload, measure
from trials.footprint import MB, in_fresh_process, memory_budget, peak_memory

if TYPE_CHECKING:
    from kvferry.engine.loading.resolved import ResolvedConfig

ROUNDS = 3
KV_BYTES = 2 << 30
MANY = replace(WORKLOADS["batch32"], name="batch320", requests=320)
LONGER = replace(WORKLOADS["long"], name="longer", prompt_tokens=8000)


def tenfold() -> None:
    print(in_fresh_process(_many_requests))


def long_prompt() -> None:
    print(in_fresh_process(_long_prompt))


def _in_turns(*workloads: Workload) -> tuple["ResolvedConfig", list[list[Round]]]:
    from kvferry.deployments.bench.in_process import InProcessTarget

    target = InProcessTarget(DEFAULT_MODEL, {"kv_cache_size": f"{KV_BYTES}B"})
    rounds = list(measure(target.generate, list(workloads), ROUNDS))
    return target.llm.resolved, [[each for each in rounds if each.workload is workload] for workload in workloads]


def _memory(resolved: "ResolvedConfig") -> str:
    peak, budget = peak_memory(os.getpid()), memory_budget(resolved.weight_bytes[0], KV_BYTES)
    return f"Peak memory {peak / MB:,.0f} MB; budget {budget / MB:,.0f} MB."


def _many_requests() -> str:
    resolved, rounds = _in_turns(WORKLOADS["batch32"], MANY)
    slow, fast = (median(each.tokens_per_second for each in some) for some in rounds)
    return f"320 requests: {fast:.0f} tokens/s; batch32: {slow:.0f} ({fast / slow:.2f}x). {_memory(resolved)}"


def _long_prompt() -> str:
    from kvferry.engine.models.weights import WeightMap

    resolved, rounds = _in_turns(WORKLOADS["long"], LONGER)
    spec, matrices = resolved.spec, WeightMap(resolved.spec, resolved.shards[0]).matrices
    in_layers = sum(matrix.size for key, matrix in matrices.items() if key != "embedding")

    def flops(tokens: int) -> float:
        """The layers' products, and both products of causal attention."""
        channels = sum(each.heads * each.head_dim for each in spec.attention)
        return 2 * in_layers * tokens + 4 * channels * tokens * (tokens + 1) / 2

    usual, stretched = (
        median(flops(each.workload.prompt_tokens) / each.completions[0].first_token_s for each in some) / 1e9
        for some in rounds
    )
    rates = f"Prefill of 8,000 tokens: {stretched:.0f} GFLOP/s; of 1,024: {usual:.0f} ({stretched / usual:.0%})."
    return f"{rates} {_memory(resolved)}"
