"""Ten times the reference load: 320 requests at once, and a prompt of 8,000 tokens."""

import os
from dataclasses import replace
from statistics import median

from kvferry.deployments.bench.command import DEFAULT_MODEL
from kvferry.deployments.bench.workloads import WORKLOADS, measure
from trials.footprint import MB, in_fresh_process, memory_budget, peak_memory

ROUNDS = 3
KV_BYTES = 2 << 30
MANY = replace(WORKLOADS["batch32"], name="batch320", requests=320)
LONGER = replace(WORKLOADS["long"], name="longer", prompt_tokens=8000)


def tenfold() -> None:
    print(in_fresh_process(_report))


def _report() -> str:
    from kvferry.deployments.bench.in_process import InProcessTarget
    from kvferry.engine.models.weights import WeightMap

    target = InProcessTarget(DEFAULT_MODEL, {"kv_cache_size": f"{KV_BYTES}B"})
    workloads = [WORKLOADS["batch32"], MANY, WORKLOADS["long"], LONGER]
    rounds = list(measure(target.generate, workloads, ROUNDS))
    few, many, long, longer = ([each for each in rounds if each.workload is workload] for workload in workloads)
    resolved = target.llm.resolved
    spec, matrices = resolved.spec, WeightMap(resolved.spec, resolved.shards[0]).matrices
    in_layers = sum(matrix.size for key, matrix in matrices.items() if key != "embedding")

    def flops(tokens: int) -> float:
        """The layers' products, and both products of causal attention."""
        channels = sum(each.heads * each.head_dim for each in spec.attention)
        return 2 * in_layers * tokens + 4 * channels * tokens * (tokens + 1) / 2

    slow, fast = (median(each.tokens_per_second for each in some) for some in (few, many))
    usual, stretched = (
        median(flops(each.workload.prompt_tokens) / each.completions[0].first_token_s for each in some) / 1e9
        for some in (long, longer)
    )
    peak, budget = peak_memory(os.getpid()), memory_budget(resolved.weight_bytes[0], KV_BYTES)
    return (
        f"320 requests: {fast:.0f} tokens/s; batch32: {slow:.0f} ({fast / slow:.2f}x).\n"
        f"Prefill of 8,000 tokens: {stretched:.0f} GFLOP/s; of 1,024: {usual:.0f} ({stretched / usual:.0%}).\n"
        f"Peak memory {peak / MB:,.0f} MB; budget {budget / MB:,.0f} MB."
    )
