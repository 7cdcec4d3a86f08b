"""How many replicas one cache manager carries.

Real schedulers with no model record what they would report. The reports are then played to a real actor, as fast as
it answers, one in flight for each replica.
"""

import logging
import os
import pickle
import random
import tempfile
import time
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from kvferry.deployments import local_ray
from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.cache.manager import CacheManager
from kvferry.engine.cache.messages import Home, Report
from kvferry.engine.cache.spec import CacheSpec
from kvferry.engine.lease import Lease
from kvferry.engine.params import SamplingParams
from kvferry.engine.plan import Outcome, Sample
from kvferry.engine.request import Request
from kvferry.engine.scheduler import Scheduler

REPLICAS, SEQUENCES, STEPS_A_SECOND = 64, 32, 50
SECONDS = 20
SHARED_TOKENS, OWN_TOKENS, REPLY_TOKENS = 256, 256, range(64, 448)


def record(name: str) -> list[Report]:
    """Whenever a sequence ends, a new one arrives."""
    chance, manager, reports = random.Random(name), CacheManager(0, "never"), []
    lease = Lease(name, CacheLayout(16, (CacheSpec(8, 128),), 2048, 0, 2048), Home(unit_bytes=1 << 20))
    scheduler = Scheduler(lease, SEQUENCES, bytes(32))
    for number in range(SECONDS * STEPS_A_SECOND):
        for slot in range(SEQUENCES - len(scheduler.running) - len(scheduler.waiting)):
            prompt = [0] * SHARED_TOKENS + chance.choices(range(50_000), k=OWN_TOKENS)
            params = SamplingParams(max_tokens=chance.choice(REPLY_TOKENS))
            scheduler.add(Request(f"{number}-{slot}", prompt, params, frozenset(), {0: []}))
        if report := scheduler.report():
            reports.append(pickle.loads(pickle.dumps(report)))
            scheduler.receive(manager.handle(report))
        if step := scheduler.plan():
            scheduler.commit(step, Outcome([Sample(1, None)] * (len(step.members) + len(step.plan.samplings)), []))
    return reports


def measure() -> None:
    recordings = [record(f"replica-{number}") for number in range(REPLICAS)]
    with tempfile.TemporaryDirectory(prefix="kvferry-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ.update(local_ray.isolation(Path(folder)) | local_ray.tuning())
        wall, busy = _play(recordings)
    rate = sum(map(len, recordings)) / SECONDS
    print(
        f"{REPLICAS} replicas of {SEQUENCES} sequences at {STEPS_A_SECOND} steps a second send {rate:,.0f} reports a "
        f"second. The actor answered {SECONDS} s of them in {wall:.1f} s, with {busy:.1f} s of CPU time. "
        f"It carries {REPLICAS * SECONDS / wall:.0f} such replicas."
    )


def _play(recordings: list[list[Report]]) -> tuple[float, float]:
    import ray  # after its environment is set

    from kvferry.cluster.manager_actor import ManagerActor, ManagerSpec

    ray.init(address="local", include_dashboard=False, object_store_memory=100 << 20, logging_level=logging.WARNING)
    try:
        manager = ManagerSpec("load", "auto").connect()
        process = psutil.Process(manager.call(ManagerActor.view).result().pid)
        start, before = time.monotonic(), sum(process.cpu_times()[:2])
        flying: dict[Any, Any] = {
            manager.call(ManagerActor.handle, reports[0]): iter(reports[1:]) for reports in recordings
        }
        while flying:
            for answer in wait(flying, return_when=FIRST_COMPLETED).done:
                rest, grant = flying.pop(answer), answer.result()
                if grant is None or grant.fetches:
                    raise RuntimeError("The actor answered otherwise than the recording's manager did.")
                if report := next(rest, None):
                    flying[manager.call(ManagerActor.handle, replace(report, manager_epoch=grant.manager_epoch))] = rest
        return time.monotonic() - start, sum(process.cpu_times()[:2]) - before
    finally:
        ray.shutdown()
