"""The workloads of `kvferry bench` on kvferry or vLLM, in process, each with its own defaults; or their profiles."""

import importlib
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from gpu_check.shapes import CONTEXT, save_config
from gpu_check.variants import VARIANTS, save_adapters
from kvferry.deployments.bench.workloads import GPU_WORKLOADS, WORKLOADS, Completion, Workload, each_output, measure

CHOSEN = [*(WORKLOADS[name] for name in ("single", "batch8", "batch32")), *GPU_WORKLOADS.values()]
FOR_VARIANTS = [each for each in CHOSEN if each.name in ("single", "batch8", "batch32", "long", "mixed")]
VLLM_VARIABLES = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}  # keep it off the network
PROMPT_IDS = 500  # that every shape has
PROFILED_TOKENS, LISTED_KERNELS = 24, 6


class Racer:
    """Both libraries have the same `LLM` and `SamplingParams`."""

    def __init__(self, device: str, engine: str, folder: str) -> None:
        """`engine` is vllm, one of kvferry's back ends, batch_invariant, or one of the `VARIANTS`."""
        settings: dict[str, Any] = {"skip_tokenizer_init": True, "load_format": "dummy", "max_model_len": CONTEXT}
        if engine == "vllm":
            os.environ.update(VLLM_VARIABLES | os.environ)
        elif engine in VARIANTS:  # all on the same attention kernel
            backend = "triton" if device == "cuda" else "reference"
            settings |= VARIANTS[engine] | {"device": device, "attention_backend": backend}
        else:
            settings |= {"batch_invariant": True} if engine == "batch_invariant" else {"attention_backend": engine}
            settings |= {"device": device}
        if device == "cpu":
            settings |= {"max_model_len": 96, "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_kv_blocks": 32}
        elif engine == "flash-attn":
            settings |= {"block_size": 256}
        self._library = importlib.import_module("vllm" if engine == "vllm" else "kvferry.engine")
        self._llm = self._library.LLM(model=folder, **settings)
        self._adapters = save_adapters(folder) if engine == "lora" else []

    def generate(self, prompts: list[list[int]], output_tokens: int | list[int], **sampling: Any) -> list[Completion]:
        settings = {"temperature": 0, "ignore_eos": True} | sampling
        counts = each_output(output_tokens, len(prompts))
        params = [self._library.SamplingParams(**settings, max_tokens=count) for count in counts]
        given = [{"prompt_token_ids": prompt} for prompt in prompts]
        adapters = list(islice(cycle(self._adapters), len(prompts))) if self._adapters else None
        outputs = self._llm.generate(given, params, use_tqdm=False, lora_request=adapters)
        return [Completion(len(output.outputs[0].token_ids), 0, 0) for output in outputs]

    def rates(self, workloads: list[Workload]) -> dict[str, float]:
        """Output tokens a second, prefill included. A short round of each comes first, for whatever compiles late."""
        rounds = measure(self.generate, [*(_cut(each, 48, 3) for each in workloads), *workloads], 1, PROMPT_IDS)
        return {each.workload.name: each.tokens_per_second for each in rounds}

    def profile(self, workload: Workload, device: str) -> str:
        """How busy the device is, and with which kernels."""
        profiles = []

        def profiled(*arguments: Any, **sampling: Any) -> list[Completion]:
            activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
            with torch.profiler.profile(activities=[activity]) as trace:
                start = time.perf_counter()
                completions = self.generate(*arguments, **sampling)
                profiles.append((trace, time.perf_counter() - start))
            return completions

        list(measure(profiled, [_cut(workload, workload.prompt_tokens, PROFILED_TOKENS)], 1, PROMPT_IDS))
        trace, seconds = profiles[-1]
        field = "self_device_time_total" if device == "cuda" else "self_cpu_time_total"
        times = sorted(((getattr(each, field) / 1e6, each.key) for each in trace.key_averages()), reverse=True)
        busy = sum(own for own, _ in times)
        lines = [f"{workload.name}: {seconds * 1e3:.0f} ms, the device busy for {busy / seconds:.0%} of it"]
        return "\n".join(lines + [f"{own / busy:13.0%} {name[:90]}" for own, name in times[:LISTED_KERNELS]])


def _cut(workload: Workload, prompt_tokens: int, output_tokens: int) -> Workload:
    prompt_tokens = min(workload.prompt_tokens, prompt_tokens)
    return replace(workload, prompt_tokens=prompt_tokens, output_tokens=min(workload.output_tokens, output_tokens))


def main(device: str, engine: str, shape: str, results: str | None = None) -> None:
    """Writes the rates to `results`, or without it prints the profiles."""
    workloads = FOR_VARIANTS if engine in VARIANTS else CHOSEN
    if device == "cpu":
        workloads = [replace(_cut(each, 8, 2), requests=2) for each in (CHOSEN[0], *CHOSEN[-2:])]
    with tempfile.TemporaryDirectory() as folder:
        racer = Racer(device, engine, save_config(shape, folder, tiny=device == "cpu"))
        if results:
            Path(results).write_text(json.dumps(racer.rates(workloads)))
        for workload in [] if results else workloads:
            print(f"profile  {shape}, {racer.profile(workload, device)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
