"""Runs inside OpenVINO's environment: prints one round's figures as JSON, or the continuation of a prompt."""

import argparse
import json
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from kvferry.deployments.bench.report import summarize
from kvferry.deployments.bench.workloads import Completion, measure, select_workloads

# By name, since the environment that type-checks this file has neither.
openvino = import_module("openvino")
genai = import_module("openvino_genai")


def open_pipeline(model: str) -> Any:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.cache_size = 1  # GiB, so that it never grows in a timed round
    # The other defaults stay, as nothing tried was faster. They include an 8-bit KV cache, coarser than ours.
    # Dynamic quantization stays too: it only applies to integer weights.
    return genai.ContinuousBatchingPipeline(model, scheduler, "CPU")


def greedy(output_tokens: int) -> Any:
    return genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True, apply_chat_template=False)


def generate(pipeline: Any, prompts: list[list[int]], output_tokens: int) -> list[Completion]:
    tensors = [openvino.Tensor(np.array([prompt], dtype=np.int64)) for prompt in prompts]
    completions = []
    for result in pipeline.generate(tensors, [greedy(output_tokens)] * len(prompts)):
        count, metrics = len(result.m_generation_ids[0]), result.perf_metrics
        first_token_s = metrics.get_ttft().mean / 1e3
        completions.append(
            Completion(count, first_token_s, first_token_s + (count - 1) * metrics.get_tpot().mean / 1e3)
        )
    return completions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--workloads", nargs="+")
    job.add_argument("--prompt")
    args = parser.parse_args()
    pipeline = open_pipeline(args.model)
    if args.prompt:
        print(pipeline.generate([args.prompt], [greedy(16)])[0].m_generation_ids[0], end="")
    else:
        print(json.dumps(summarize(measure(partial(generate, pipeline), select_workloads(args.workloads), rounds=1))))


if __name__ == "__main__":
    main()
