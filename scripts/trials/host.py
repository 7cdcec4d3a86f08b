"""What a step costs the host, and how many tokens the graph can pass on, when the device takes no time."""

import asyncio
import json
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import torch

from kvferry.deployments.bench.command import DEFAULT_MODEL
from kvferry.engine import LLM, SamplingParams
from kvferry.engine.heap import frozen_heap
from peers.processes import serving
from trials.servers import replica_pids

SEQUENCES, PROMPT_TOKENS, REPLY_TOKENS = 256, range(64, 512), range(400, 1200)
STEPS, SERVED_SECONDS = 3000, 10
# torch's operations on logits this narrow take about as long as launching them on a GPU does.
NARROW_VOCABULARY = 8
SAMPLINGS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "top_p and penalties": {"temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.05, "presence_penalty": 0.5},
}


def step_time() -> None:
    """The mean covers all that the engine does: admissions, prompts, the cache manager and the garbage collector."""
    from trials.null_device import plugged_in  # it imports Ray

    torch.set_num_threads(1)
    for name, sampling in SAMPLINGS.items():
        with tempfile.TemporaryDirectory() as folder, plugged_in():
            _save_shape(folder, NARROW_VOCABULARY)
            llm = LLM(folder, skip_tokenizer_init=True, load_format="dummy", max_num_batched_tokens=8192)
        times = _time_steps(llm, sampling)
        print(
            f"A step of {SEQUENCES} sequences, {name}: {statistics.mean(times) * 1e3:.2f} ms on average, "
            f"{statistics.median(times) * 1e3:.2f} at the median, and {max(times) * 1e3:.1f} at most."
        )


def _time_steps(llm: LLM, sampling: dict[str, float]) -> list[float]:
    """Whenever a sequence ends, a new one arrives."""
    chance, scheduler, times = random.Random(0), llm.engine.scheduler, []
    with frozen_heap():
        for step in range(STEPS):
            requests = []
            for number in range(SEQUENCES - len(scheduler.running) - len(scheduler.waiting)):
                prompt = chance.choices(range(NARROW_VOCABULARY), k=chance.choice(PROMPT_TOKENS))
                params = SamplingParams.model_validate({"max_tokens": chance.choice(REPLY_TOKENS), **sampling})
                params.ignore_eos = True
                requests.append(llm.limits.make_request(f"{step}-{number}", prompt, params, chance, None))
            start = time.perf_counter()
            for request in requests:
                scheduler.add(request)
            llm.engine.step()
            times.append(time.perf_counter() - start)
    return times[STEPS // 10 :]  # once all are under way


def token_rate() -> None:
    from trials.null_device import SERVED_STEP_SECONDS

    with tempfile.TemporaryDirectory() as folder:
        _save_shape(folder, 49_152)
        flags = ["--load-format", "dummy", "--tokenizer", DEFAULT_MODEL, "--max-num-batched-tokens", "2048"]
        with serving([sys.executable, "-m", "trials.null_server", "serve", folder, "--grpc-port", "0", *flags]) as url:
            rate, cores = asyncio.run(_stream_all(url))
    offered = SEQUENCES / SERVED_STEP_SECONDS
    print(f"{SEQUENCES} streams get {rate:,.0f} tokens a second, from a device that could make {offered:,.0f}.")
    print(f"Cores used: {', '.join(f'{name} {share:.2f}' for name, share in cores.items())}.")


async def _stream_all(url: str) -> tuple[float, dict[str, float]]:
    """The tokens that reach the client in some seconds, by the usage in each stream's latest event."""
    tokens = [0] * SEQUENCES

    async def stream(session: aiohttp.ClientSession, number: int) -> None:
        body = {"prompt": "Hello", "max_tokens": 4000, "ignore_eos": True, "top_p": 0.9, "stream": True}
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            async for piece in response.content.iter_any():
                if counts := re.findall(rb'"completion_tokens":(\d+),', piece):
                    tokens[number] = int(counts[-1])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        streams = [asyncio.create_task(stream(session, number)) for number in range(SEQUENCES)]
        await asyncio.sleep(5)
        before, used, start = sum(tokens), _cpu_seconds(), time.monotonic()
        await asyncio.sleep(SERVED_SECONDS)
        seconds, count = time.monotonic() - start, sum(tokens) - before
        cores = {name: (total - used[name]) / seconds for name, total in _cpu_seconds().items()}
        for each in streams:
            each.result() if each.done() else each.cancel()
        await asyncio.gather(*streams, return_exceptions=True)
    return count / seconds, cores


def _cpu_seconds() -> dict[str, float]:
    pids = {name: replica_pids(name, psutil.Process()) for name in ("Engine", "Detokenizer", "Ingress")}
    return {name: sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in own) for name, own in pids.items()}


def _save_shape(folder: str, vocab_size: int) -> None:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"model_type": "llama", "vocab_size": vocab_size, "max_position_embeddings": 4096, **sizes}
    Path(folder, "config.json").write_text(json.dumps(config))
