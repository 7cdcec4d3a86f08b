"""How long each single kill or freeze pauses a stream, and how quickly /health answers meanwhile."""

import contextlib
import http.client
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from kvferry.deployments.bench.command import DEFAULT_MODEL
from trials import faults
from trials.client import Client, wait_for
from trials.resuming import ResumedStream
from trials.servers import served

KINDS = ("engine", "tokenizer", "detokenizer", "cache manager", "tier", "journal", "ingress", "proxy")
FAULTS = [*itertools.product(KINDS, ("kill", "freeze")), ("detokenizer", "silence")]
USERS, REPLY_TOKENS = 4, 48
PROBE_SECONDS = 0.1
CALM_SECONDS = 5


class Traffic:
    """Users who start a stream as soon as their last has ended, and a probe of /health."""

    def __init__(self, server: Client) -> None:
        self._url, self._numbers = server.url, itertools.count()
        self._streams: list[ResumedStream] = []
        self._current: dict[int, ResumedStream] = {}  # by user
        self._probes: list[tuple[float, float, int | None]] = []  # when, how long, and the status if one came
        self.done = threading.Event()

    def use(self, user: int) -> None:
        while not self.done.is_set():
            body = {"prompt": f"Story {next(self._numbers)}:", "max_tokens": REPLY_TOKENS + user, "ignore_eos": True}
            stream = self._current[user] = ResumedStream(self._url, "/v1/completions", body)
            self._streams.append(stream)
            stream.run()

    def probe(self) -> None:
        while not self.done.wait(PROBE_SECONDS):
            start, status = time.monotonic(), None
            connection = http.client.HTTPConnection(self._url.removeprefix("http://"), timeout=30)
            with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
                connection.request("GET", "/health")
                status = connection.getresponse().status
            self._probes.append((start, time.monotonic() - start, status))

    def wait_until_flowing(self) -> None:
        now = time.monotonic()

        def flows(stream: ResumedStream) -> bool:
            return bool(stream.events) and stream.times[-1] > now

        wait_for(lambda: len(self._current) == USERS and all(map(flows, self._current.values())), "every stream")

    def describe(self, since: float) -> str:
        """The wait for a first token counts as a pause, since only that shows a tokenizer's fault."""
        if errors := [stream.error for stream in self._streams if stream.error]:
            raise RuntimeError(f"A stream was lost: {errors[0]}")
        gaps = [pair for stream in self._streams for pair in itertools.pairwise(stream.times)]
        pause = max(later - earlier for earlier, later in gaps if later > since)
        probes = [(seconds, status) for start, seconds, status in self._probes if start + seconds > since]
        slowest, failed = max(seconds for seconds, _ in probes), sum(status != 200 for _, status in probes)
        health = f"/health at most {1000 * slowest:5,.0f} ms, {failed} of {len(probes)} not 200"
        return f"longest pause {pause:4.1f} s; {health}"


def measure() -> None:
    engine = {"device": "cpu", "threads": 1, "max_model_len": 512, "num_kv_blocks": 64}
    settings = {"pools": {"main": {"min_replicas": 2}}, "cache": {"host_size": "64MiB"}, "frontend_replicas": 2}
    with served(0, model=DEFAULT_MODEL, engine=engine, **settings) as server:
        measure_on(server, FAULTS)


def measure_on(server: Client, planned: list[tuple[str, str]]) -> None:
    wait_for(lambda: faults.is_whole(server), "two of every replica")
    traffic = Traffic(server)
    with ThreadPoolExecutor(USERS + 1) as threads:
        work = [threads.submit(traffic.probe), *(threads.submit(traffic.use, user) for user in range(USERS))]
        try:
            traffic.wait_until_flowing()
            start = time.monotonic()
            time.sleep(CALM_SECONDS)
            print(f"{'No fault':>20}: {traffic.describe(start)}.")
            for kind, action in planned:
                print(f"{f'{action.capitalize()} {kind}':>20}: {_measure_fault(server, traffic, action, kind)}.")
        finally:
            traffic.done.set()
        for each in work:
            each.result()


def _measure_fault(server: Client, traffic: Traffic, action: str, kind: str) -> str:
    start = time.monotonic()
    victims = faults.strike(server, action, kind, random.Random(0))
    if not victims:
        raise RuntimeError(f"There was no {kind} to {action}.")
    wait_for(lambda: not any(map(faults.lives, victims)), f"the {kind} to be ended")
    wait_for(lambda: faults.is_whole(server) and faults.processes(server, kind), "a replacement", period=1)
    seconds = time.monotonic() - start
    traffic.wait_until_flowing()
    return f"{traffic.describe(start)}; replaced after {seconds:.0f} s"
