"""An ingress's picture of the engine replicas: which there are, how loaded, and which are leaving."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvferry.cluster.config import PoolSettings
from kvferry.cluster.kv_transfer import rpc
from kvferry.cluster.manager_actor import ManagerActor, NamedActor
from kvferry.cluster.messages import GetStatus, ReplicaStatus
from kvferry.cluster.routing import Candidate
from kvferry.cluster.tasks import spawn

ANSWER_SECONDS = 3.0
SILENT_SECONDS = 20.0  # after which a replica that neither answers nor refuses counts as dead


@dataclass
class ReplicaEntry:
    status: ReplicaStatus
    listed: bool = True  # Serve routes to it
    heard: float = field(default_factory=time.monotonic)
    doubted: float = 0.0  # when a call to it last failed
    ours: int = 0  # this ingress's sequences on it
    ours_when_heard: int = 0

    @property
    def is_leaving(self) -> bool:
        return not self.listed or self.status.retiring

    @property
    def is_serving(self) -> bool:
        return not self.is_leaving and not self.status.failure and self.doubted < self.heard

    def candidate(self, cached: int = 0) -> Candidate:
        """Its last status, corrected for what we have sent it since, so that a burst is spread."""
        status = self.status
        load = max(self.ours, status.running + status.waiting + self.ours - self.ours_when_heard)
        waiting = max(0, load - status.max_num_seqs, min(status.waiting, load - status.running))
        return Candidate(status.name, status.pool, load, waiting, cached)


class ReplicaDirectory:
    def __init__(
        self, pools: Mapping[str, PoolSettings], handles: Mapping[str, DeploymentHandle[Any]], manager: NamedActor
    ) -> None:
        self.pools, self.handles, self.manager = pools, handles, manager
        self.replicas: dict[str, ReplicaEntry] = {}
        self._departed_counters: Counter[str] = Counter()
        self._departed_timings: Counter[str] = Counter()
        self._refreshed = asyncio.Event()
        self._polling = asyncio.Lock()
        self._waking: dict[str, asyncio.Task[None]] = {}

    @property
    def serving(self) -> list[ReplicaEntry]:
        return [replica for replica in self.replicas.values() if replica.is_serving]

    def counters(self) -> Counter[str]:
        """Those of a replica that died are as of its last answer."""
        return sum((Counter(each.status.counters) for each in self.replicas.values()), self._departed_counters)

    def timings(self) -> Counter[str]:
        return sum((Counter(each.status.timings) for each in self.replicas.values()), self._departed_timings)

    async def refresh(self) -> None:
        async with self._polling:
            dead = [name for names in await asyncio.gather(*map(self._poll, self.pools)) for name in names]
            for name in dead:
                status = self.replicas.pop(name).status
                self._departed_counters.update(status.counters)
                self._departed_timings.update(status.timings)
            self.manager.call(ManagerActor.forget, dead)
            self._refreshed.set()
            self._refreshed = asyncio.Event()

    async def next_refresh(self) -> None:
        await self._refreshed.wait()

    def wake(self, pool: str) -> None:
        """Queue a call at the pool. That makes Serve start a replica, and tells us the moment that one is up."""

        async def knock() -> None:
            with suppress(RayError, RayServeException):
                status = await self.handles[pool].status.remote()
                known = self.replicas.get(status.name)
                if known is None or not (known.is_leaving or status.failure):
                    await self.refresh()
            await asyncio.sleep(0.1)

        if pool not in self._waking or self._waking[pool].done():
            self._waking[pool] = spawn(knock())

    async def _poll(self, pool: str) -> list[str]:
        """Returns the pool's dead. Serve has no hook for a drain, but a draining replica drops out of broadcasts."""
        asked = time.monotonic()
        answers: dict[str, ReplicaStatus] = {}
        conclusive = True
        try:
            calls = self.handles[pool].broadcast("status")
            results = await calls.results_async(timeout_s=ANSWER_SECONDS, return_exceptions=True)
            answers = {result.name: result for result in results if isinstance(result, ReplicaStatus)}
            conclusive = len(answers) == len(results)
        except RayServeException:  # it has no replica
            pass
        except TimeoutError:
            conclusive = False
        for name, status in answers.items():
            self._hear(self.replicas.setdefault(name, ReplicaEntry(status)), status, asked).listed = True
        others = [each for name, each in self.replicas.items() if each.status.pool == pool and name not in answers]
        for replica in others if conclusive else ():
            replica.listed = False
        alive = await asyncio.gather(*map(self._ask_directly, others))
        return [replica.status.name for replica, lives in zip(others, alive, strict=True) if not lives]

    async def _ask_directly(self, replica: ReplicaEntry) -> bool:
        asked = time.monotonic()
        try:
            answer, _ = await rpc.call(replica.status.address, GetStatus(), ANSWER_SECONDS)
            self._hear(replica, ReplicaStatus(**answer), asked)
        except rpc.RpcError as error:
            replica.doubted = time.monotonic()
            return isinstance(error.__cause__, TimeoutError) and replica.doubted - replica.heard < SILENT_SECONDS
        return True

    def _hear(self, replica: ReplicaEntry, status: ReplicaStatus, asked: float) -> ReplicaEntry:
        replica.status, replica.heard, replica.ours_when_heard = status, asked, replica.ours
        return replica
