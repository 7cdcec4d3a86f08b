"""Runs inside OpenVINO's environment: prints one round's figures as JSON, or the continuation of a prompt."""

import argparse
import itertools
import json
import math
import time
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from kvferry.deployments.bench.report import summarize
from kvferry.deployments.bench.workloads import DEFAULT_RATE, Completion, measure, select_workloads

# By name, since the environment that type-checks this file has neither.
openvino = import_module("openvino")
genai = import_module("openvino_genai")
_ids = itertools.count()


def open_pipeline(model: str) -> Any:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.cache_size = 2  # GiB, so that it never grows in a timed round
    # The other defaults stay, as nothing tried was faster. They include an 8-bit KV cache, coarser than ours.
    # Dynamic quantization stays too: it only applies to integer weights.
    return genai.ContinuousBatchingPipeline(model, scheduler, "CPU")


def greedy(output_tokens: int) -> Any:
    return genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True, apply_chat_template=False)


def generate(pipeline: Any, prompts: list[list[int]], output_tokens: int, rate: float = math.inf) -> list[Completion]:
    """By our clock, from the moment that each request is due. Its own metrics leave out the wait in its queue."""
    start, handles = time.perf_counter(), list[Any]()
    counts, deliveries = [0] * len(prompts), [list[float]() for _ in prompts]
    while len(handles) < len(prompts) or pipeline.has_non_finished_requests():
        if not pipeline.has_non_finished_requests():
            time.sleep(max(0.0, start + len(handles) / rate - time.perf_counter()))
        while len(handles) < len(prompts) and time.perf_counter() >= start + len(handles) / rate:
            tensor = openvino.Tensor(np.array([prompts[len(handles)]], dtype=np.int64))
            handles.append(pipeline.add_request(next(_ids), tensor, greedy(output_tokens)))
        pipeline.step()
        now = time.perf_counter() - start
        for number, handle in enumerate(handles):
            while handle.can_read():
                if count := sum(len(each.generated_ids) for each in handle.read().values()):
                    counts[number] += count
                    deliveries[number].append(now - number / rate)
    return list(map(Completion.delivered, counts, deliveries))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--workloads", nargs="+")
    job.add_argument("--prompt")
    parser.add_argument("--request-rate", type=float, default=DEFAULT_RATE)
    args = parser.parse_args()
    pipeline = open_pipeline(args.model)
    if args.prompt:
        print(pipeline.generate([args.prompt], [greedy(16)])[0].m_generation_ids[0], end="")
    else:
        workloads = select_workloads(args.workloads, args.request_rate)
        print(json.dumps(summarize(measure(partial(generate, pipeline), workloads, rounds=1))))


if __name__ == "__main__":
    main()
