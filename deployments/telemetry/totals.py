"""Counters and histograms of requests, as flat totals that add up across ingresses."""

import asyncio
import bisect
import itertools
import math
import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvferry.cluster import timings
from kvferry.deployments.telemetry.record import RequestRecord

SHARE_SECONDS = 2.0
SECONDS = (*timings.BOUNDS[:-1], 160.0, 320.0, 640.0, 1280.0, math.inf)
TOKENS = (*(float(step * 10**power) for power in range(6) for step in (1, 2, 5)), 1e6, math.inf)

Totals = dict[str, float]


class Histogram(NamedTuple):
    name: str
    meaning: str
    bounds: tuple[float, ...]

    def observe(self, totals: Totals, value: float) -> None:
        _add(totals, f"{self.name} {bisect.bisect_left(self.bounds, value)}", 1)
        _add(totals, f"{self.name} sum", value)

    def read(self, totals: Mapping[str, float]) -> tuple[list[tuple[float, float]], float]:
        """How many were within each bound, and their sum."""
        counts = itertools.accumulate(totals.get(f"{self.name} {number}", 0) for number in range(len(self.bounds)))
        return list(zip(self.bounds, counts, strict=True)), totals.get(f"{self.name} sum", 0)


QUEUE_TIME = Histogram("request_queue_time_seconds", "From a tokenized request to its first step.", SECONDS)
LATENCY = Histogram("e2e_request_latency_seconds", "From a completed request's arrival to its end.", SECONDS)
PROMPT_TOKENS = Histogram("request_prompt_tokens", "In all the prompts of a completed request.", TOKENS)
GENERATED_TOKENS = Histogram("request_generation_tokens", "In all the choices of a completed request.", TOKENS)
HISTOGRAMS = (QUEUE_TIME, LATENCY, PROMPT_TOKENS, GENERATED_TOKENS)


class RequestTotals:
    """A scrape may reach any ingress, so each also keeps the last totals of the others, living or dead."""

    def __init__(self) -> None:
        self._own: Totals = {}
        self._by_ingress: dict[str, Totals] = {uuid.uuid4().hex: self._own}

    def add(self, record: RequestRecord) -> None:
        own = self._own
        _add(own, "ended", 1)
        _add(own, f"outcome {record.outcome}", 1)
        if record.queue_seconds is not None:
            QUEUE_TIME.observe(own, record.queue_seconds)
        if record.outcome == "completed" and record.dispatched is not None:
            LATENCY.observe(own, record.seconds)
            PROMPT_TOKENS.observe(own, record.prompt_tokens)
            GENERATED_TOKENS.observe(own, record.completion_tokens)
            for reason, choices in record.finish_reasons.items():
                _add(own, f"finished {reason}", choices)

    def combined(self) -> Totals:
        combined: Counter[str] = Counter()
        for totals in self._by_ingress.values():
            combined.update(totals)
        return dict(combined)

    def copies(self) -> dict[str, Totals]:
        return {name: dict(totals) for name, totals in self._by_ingress.items()}

    def learn(self, by_ingress: Mapping[str, Totals]) -> None:
        """Of two versions of an ingress's totals, the later has more requests."""
        for name, totals in by_ingress.items():
            if totals.get("ended", 0) > self._by_ingress.get(name, {}).get("ended", 0):
                self._by_ingress[name] = totals

    async def follow(self, ingresses: DeploymentHandle[Any]) -> None:
        while True:
            await asyncio.sleep(SHARE_SECONDS)
            with suppress(RayError, RayServeException, TimeoutError):  # the next round catches up
                calls = ingresses.broadcast("request_totals")
                for answer in await calls.results_async(timeout_s=SHARE_SECONDS, return_exceptions=True):
                    if isinstance(answer, dict):
                        self.learn(answer)


def _add(totals: Totals, key: str, amount: float) -> None:
    totals[key] = totals.get(key, 0) + amount
