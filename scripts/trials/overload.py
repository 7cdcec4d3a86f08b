"""What a burst and oversized requests cost a running stream, and what the request log costs."""

import asyncio
import json
import logging
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import aiohttp
import psutil

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.bench.command import DEFAULT_MODEL
from kvferry.deployments.bench.served import ServedTarget
from kvferry.deployments.bench.workloads import WORKLOADS, measure
from kvferry.deployments.logs import LineFormatter
from kvferry.deployments.telemetry import recorder
from kvferry.deployments.telemetry.record import AttemptRecord
from kvferry.engine.request import TokenEvent
from trials.client import Client, Stream, wait_for
from trials.footprint import MB
from trials.servers import replica_pids, served

PROMPTS = 100  # in each request of a burst
BURSTS = 3
# A stream waits one step for each token, whatever the ingress does. These keep a step short, and leave a core free.
ENGINE = {"max_num_seqs": 32, "max_num_batched_tokens": 32, "threads": 1}
JSON = {"Content-Type": "application/json"}


class Answer(NamedTuple):
    status: int
    seconds: float


def oversized() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """A name, a path and a body."""
    completions = "/v1/completions"
    yield "25 prompts of 600 kB", completions, {"prompt": ["Some more words. " * 35_300] * 25}
    yield "150,000 messages", "/v1/chat/completions", {"messages": [{"role": "user"}] * 150_000}
    yield "2.5 million stop_token_ids", completions, {"prompt": "a", "stop_token_ids": [1000] * 2_500_000}
    biases = dict.fromkeys(range(49_000), 1)
    yield "49,000 logit_bias entries with n: 128", completions, {"prompt": "a", "logit_bias": biases, "n": 128}


def stress() -> None:
    with served(model=DEFAULT_MODEL, engine=ENGINE, shutdown_grace_s=1) as server:  # its stream is left running
        ingress = psutil.Process(replica_pids("Ingress", psutil.Process())[0])
        running = server.stream(prompt="Once upon a time", max_tokens=8000, ignore_eos=True)
        wait_for(lambda: running.times, "the stream to begin")
        for name, path, body in oversized():
            content = json.dumps(body).encode()
            start = time.monotonic()
            status = server.http.post(path, content=content, headers=JSON).status_code
            seconds = time.monotonic() - start
            print(f"{name}: {status} after {seconds:.2f} s. The stream paused for {_pause(running, start):.2f} s.")
        asyncio.run(_bursts(server, running, ingress))


def log_cost() -> None:
    batch32 = WORKLOADS["batch32"]
    with served(model=DEFAULT_MODEL) as server:
        (taken,) = measure(ServedTarget(server.url, None, None).generate, [batch32], 1)
    cost = _recording_seconds(taken.completions[0].output_tokens)
    share = cost * batch32.requests / taken.wall_s
    print(f"The request log takes {cost * 1e6:.0f} us for each request of batch32: {share:.3%} of its time.")


async def _bursts(server: Client, running: Stream, ingress: psutil.Process) -> None:
    """The requests that are let in stay open, so that the queue stays full."""
    count = -(-10 * LimitSettings().max_queue // PROMPTS)
    prompts = [f"Story {number}:" for number in range(PROMPTS)]
    content = json.dumps({"prompt": prompts, "max_tokens": 1000, "ignore_eos": True, "stream": True}).encode()
    readers: list[asyncio.Task[None]] = []

    async def drain(response: aiohttp.ClientResponse) -> None:
        async with response:
            async for _ in response.content.iter_any():
                pass

    async def ask(method: str, path: str, data: bytes | None = None) -> Answer:
        start = time.monotonic()
        response = await session.request(method, server.url + path, data=data, headers=JSON)
        readers.append(asyncio.create_task(drain(response)))
        return Answer(response.status, time.monotonic() - start)

    print(f"The ingress has {ingress.memory_info().rss / MB:.0f} MB.")
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for _ in range(BURSTS):
            start = time.monotonic()
            burst = asyncio.gather(*(ask("POST", "/v1/completions", content) for _ in range(count)))
            checks = []
            while not burst.done() or time.monotonic() - start < 5:
                await asyncio.sleep(0.1)
                checks.append(await ask("GET", "/health"))
            answers = await burst
            refused = sorted(each.seconds for each in answers if each.status == 429)
            print(
                f"{count} requests of {PROMPTS} prompts at once: {dict(Counter(each.status for each in answers))}. "
                f"A 429 took {refused[0]:.2f} s at first, {median(refused):.2f} s in the median and "
                f"{refused[-1]:.2f} s at most. /health gave {sorted({each.status for each in checks})} within "
                f"{max(each.seconds for each in checks):.2f} s. The stream paused for "
                f"{await asyncio.to_thread(_pause, running, start):.2f} s. "
                f"The ingress has {ingress.memory_info().rss / MB:.0f} MB."
            )
        for reader in readers:
            reader.cancel()


def _pause(stream: Stream, since: float) -> float:
    """The longest between then and now. It waits for the next token, so that a pause that has begun counts whole."""
    now = time.monotonic()
    wait_for(lambda: stream.times[-1] > now, "the stream to go on", 30)
    return max(later - earlier for earlier, later in pairwise(stream.times[:]) if later > since)


def _recording_seconds(tokens: int, rounds: int = 1000) -> float:
    """All that is done to record one request. Between two servers, so small a cost would be lost in the noise."""
    event, writer = TokenEvent("", 0, 0, [0]), recorder.Recorder()
    with tempfile.TemporaryFile("w") as file:
        handler = logging.StreamHandler(file)
        handler.setFormatter(LineFormatter("%(levelname)s %(asctime)s %(message)s"))
        recorder.logger.handlers, recorder.logger.propagate = [handler], False
        recorder.logger.setLevel(logging.INFO)
        start = time.perf_counter()
        for _ in range(rounds):
            with writer.recording("/v1/completions", {}) as record:
                record.dispatched = time.monotonic()
                record.attempts.append([AttemptRecord("replica", "main")])
                for number in range(tokens):
                    record.count(event, is_first=number == 0)
        return (time.perf_counter() - start) / rounds
