"""An ingress's picture of the engine replicas: which there are, how loaded, and which are leaving."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvferry.cluster.config import PoolSettings
from kvferry.cluster.kv_transfer import rpc
from kvferry.cluster.liveness.actors import until_actor_lost
from kvferry.cluster.liveness.observer import Loss, Observer
from kvferry.cluster.manager_actor import ManagerActor, NamedActor
from kvferry.cluster.messages import GetStatus, ReplicaStatus
from kvferry.cluster.routing import Candidate
from kvferry.cluster.tasks import Coalesced, spawn

State = Literal["serving", "draining", "unresponsive", "failed"]

ANSWER_SECONDS = 3.0
REFRESH_SECONDS = 0.5
REMEMBERED_DEPARTURES = 1000

logger = logging.getLogger(__name__)


@dataclass
class ReplicaEntry:
    status: ReplicaStatus
    listed: bool = True  # Serve routes to it
    heard: float = field(default_factory=time.monotonic)
    doubted: float = 0.0  # when a call to it last failed
    ours: int = 0  # this ingress's sequences on it
    ours_when_heard: int = 0
    observer: Observer | None = None
    polling: Coalesced | None = None

    @property
    def is_leaving(self) -> bool:
        return not self.listed or self.status.retiring

    @property
    def state(self) -> State:
        if self.status.failure:
            return "failed"
        if self.observer and self.observer.is_suspect:
            return "unresponsive"
        return "draining" if self.is_leaving else "serving"

    @property
    def is_serving(self) -> bool:
        return self.state == "serving" and self.doubted < self.heard

    def doubt(self) -> None:
        """A call to it has failed, perhaps by no fault of its own. It gets no request until it has answered again."""
        self.doubted = time.monotonic()
        if self.polling:
            self.polling.soon()

    def candidate(self, cached: int = 0) -> Candidate:
        """Its last status, corrected for what we have sent it since, so that a burst is spread."""
        status = self.status
        load = max(self.ours, status.running + status.waiting + self.ours - self.ours_when_heard)
        waiting = max(0, load - status.max_num_seqs, min(status.waiting, load - status.running))
        return Candidate(status.name, status.pool, load, waiting, cached)


class ReplicaDirectory:
    """Each pool and each replica is polled on its own, so one that doesn't answer delays no news of another."""

    def __init__(
        self, pools: Mapping[str, PoolSettings], handles: Mapping[str, DeploymentHandle[Any]], manager: NamedActor
    ) -> None:
        self.pools, self.handles, self.manager = pools, handles, manager
        self.replicas: dict[str, ReplicaEntry] = {}
        self.lost: Counter[str] = Counter()  # by pool, without those that were drained
        self.on_departure: Callable[[str, str], None] = lambda name, cause: None
        self._departed: deque[str] = deque(maxlen=REMEMBERED_DEPARTURES)  # a late answer must not bring one back
        self._departed_counters: Counter[str] = Counter()
        self._departed_timings: Counter[str] = Counter()
        self._refreshed = asyncio.Event()
        self._listings = [Coalesced(partial(self._list, pool)) for pool in pools]
        self._waking: dict[str, asyncio.Task[None]] = {}
        self._checking: dict[str, asyncio.Task[None]] = {}

    @property
    def serving(self) -> list[ReplicaEntry]:
        return [replica for replica in self.replicas.values() if replica.is_serving]

    def counters(self) -> Counter[str]:
        """Those of a replica that died are as of its last answer."""
        return sum((Counter(each.status.counters) for each in self.replicas.values()), self._departed_counters)

    def timings(self) -> Counter[str]:
        return sum((Counter(each.status.timings) for each in self.replicas.values()), self._departed_timings)

    def poll(self) -> "list[asyncio.Task[None]]":
        """Ask each known replica for its status. Returns the calls that are worth waiting for."""
        calls = [(each.polling.soon(), each.state) for each in self.replicas.values() if each.polling]
        return [call for call, state in calls if state != "unresponsive"]

    async def refresh(self, seconds: float = REFRESH_SECONDS) -> None:
        """Also look for new replicas. Answers that take longer than `seconds` are taken in when they come."""
        self.manager.call(ManagerActor.forget, [])
        await asyncio.wait([*self.poll(), *(each.soon() for each in self._listings)], timeout=seconds)
        self._announce()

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

    def check_unlisted(self, addresses: Mapping[str, str]) -> None:
        """The manager knows of these replicas. One that died unseen by any ingress would keep its pins on others."""

        async def check(name: str) -> None:
            try:
                await rpc.call(addresses[name], GetStatus(), ANSWER_SECONDS)
            except rpc.RpcError as error:
                if isinstance(error.__cause__, ConnectionRefusedError):
                    self.manager.call(ManagerActor.forget, [name])
            finally:
                del self._checking[name]

        for name in addresses.keys() - self.replicas.keys() - self._checking.keys():
            self._checking[name] = spawn(check(name))

    def _announce(self) -> None:
        self._refreshed.set()
        self._refreshed = asyncio.Event()

    async def _list(self, pool: str) -> None:
        """Serve has no hook for a drain, but a draining replica drops out of broadcasts."""
        asked = time.monotonic()
        try:
            calls = self.handles[pool].broadcast("status")
            results = await calls.results_async(timeout_s=ANSWER_SECONDS, return_exceptions=True)
        except RayServeException:  # it has no replica
            results = []
        except TimeoutError:
            return
        answers = {result.name: result for result in results if isinstance(result, ReplicaStatus)}
        for name, status in answers.items():
            if name in self.replicas:
                self.replicas[name].listed = True
                self._hear(self.replicas[name], status, asked)
            elif name not in self._departed:
                self._add(status)
        if len(answers) == len(results):
            for name, replica in self.replicas.items():
                if replica.status.pool == pool and name not in answers:
                    replica.listed = False

    async def _ask(self, replica: ReplicaEntry) -> None:
        """No answer says only that it is busy. Its observer tells whether it has hung or died."""
        asked = time.monotonic()
        with suppress(rpc.RpcError):
            answer, _ = await rpc.call(replica.status.address, GetStatus(), ANSWER_SECONDS)
            self._hear(replica, ReplicaStatus(**answer | {"contact": replica.status.contact}), asked)

    def _hear(self, replica: ReplicaEntry, status: ReplicaStatus, asked: float) -> None:
        if asked < replica.heard:
            return
        was_serving = replica.is_serving
        replica.status, replica.heard, replica.ours_when_heard = status, asked, replica.ours
        if replica.observer:
            replica.observer.heard()
        if replica.is_serving and not was_serving:
            self._announce()

    def _add(self, status: ReplicaStatus) -> None:
        assert status.contact
        replica = self.replicas[status.name] = ReplicaEntry(status)
        replica.observer, replica.polling = Observer(status.contact), Coalesced(partial(self._ask, replica))
        spawn(self._follow(replica, replica.observer))
        self._announce()

    async def _follow(self, replica: ReplicaEntry, observer: Observer) -> None:
        loss = await until_actor_lost(observer)
        status, name = replica.status, replica.status.name
        del self.replicas[name]
        self._departed.append(name)
        self._departed_counters.update(status.counters)
        self._departed_timings.update(status.timings)
        cause = status.failure or f"{loss.value.capitalize()}."
        if replica.is_leaving and loss is Loss.DIED and not status.failure and not replica.ours:
            logger.info("Replica %s of pool '%s' has left.", name, status.pool)
        else:
            self.lost[status.pool] += 1
            line = "Lost replica %s of pool '%s' (pid %d on %s), with %d sequences running and %d waiting. %s"
            logger.warning(line, name, status.pool, *observer.contact[:2], status.running, status.waiting, cause)
        self.on_departure(name, cause)
        self.manager.call(ManagerActor.forget, [name])
