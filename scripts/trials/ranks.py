"""Peak memory in process, and what a second rank costs in speed."""

from statistics import median

import psutil

from kvferry.deployments.bench.command import DEFAULT_MODEL
from kvferry.deployments.bench.workloads import select_workloads
from peers.models import EXPERTS, HYBRID
from peers.processes import bench_round
from trials.footprint import MB, in_fresh_process, memory_budget, peak_memory

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
KV_BYTES = 256 << 20


def memory() -> None:
    for model, ranks in ((DEFAULT_MODEL, 1), (LARGER_MODEL, 1), (LARGER_MODEL, 2)):
        _report_memory(model, model, ranks)


def memory_of_experts_and_hybrid() -> None:
    for model in (EXPERTS, HYBRID):
        _report_memory(model.label, str(model.checkpoint()), 1)


def _report_memory(name: str, model: str, ranks: int) -> None:
    """Linux only. It runs in a fresh process, after a short run that may compile kernels."""
    for fill in (False, True):
        peaks = in_fresh_process(_peaks, model, ranks, fill)
    for rank, (weights, peak) in enumerate(peaks):
        budget = memory_budget(weights, KV_BYTES)
        print(
            f"{name}, rank {rank + 1} of {ranks}: peak {peak / MB:,.0f} MB; budget {budget / MB:,.0f} MB "
            f"(weights {weights / MB:,.0f} MB, cache {KV_BYTES / MB:,.0f} MB)."
        )


def _peaks(model: str, ranks: int, fill: bool) -> list[tuple[int, int]]:
    """Each rank's weights and peak RSS, once the whole cache has been written."""
    from kvferry.engine import LLM, EngineSettings, SamplingParams
    from kvferry.engine.loading.resolved import ResolvedConfig

    with LLM(model, tensor_parallel_size=ranks, kv_cache_size=f"{KV_BYTES}B", max_model_len=1024) as llm:
        layout = llm.engine.scheduler.lease.layout
        prompts = [{"prompt_token_ids": [number] * 254} for number in range(layout.num_blocks // 16 + 1)]
        llm.generate(prompts if fill else prompts[:1], SamplingParams(max_tokens=2), use_tqdm=False)
        processes = psutil.Process().children() if ranks > 1 else [psutil.Process()]
        peaks = [peak_memory(process.pid) for process in processes]
    weights = ResolvedConfig.of(model, EngineSettings(tensor_parallel_size=ranks)).weight_bytes
    return list(zip(weights, peaks, strict=True))


def speed() -> None:
    """In turns, since a machine's speed drifts."""
    shapes = [("--threads", "2"), ("--threads", "1", "-tp", "2")]
    workloads = select_workloads(["batch8"])
    rounds = [
        [bench_round(workloads, LARGER_MODEL, *flags)["batch8"]["tokens_per_second"] for flags in shapes]
        for _ in range(3)
    ]
    one, two = map(median, zip(*rounds, strict=True))
    print(
        f"{LARGER_MODEL}, batch8: {one:.0f} tokens/s on one rank of two threads, "
        f"{two:.0f} on two ranks of one ({two / one:.0%})."
    )
