"""One engine replica: its ranks, its engine's thread, and the requests that pass through it."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from kvferry.cluster.config import CacheSettings, PoolSettings
from kvferry.cluster.kv_transfer.client import KVTransferClient, pack
from kvferry.cluster.kv_transfer.rpc import Reply, RpcServer
from kvferry.cluster.liveness.actors import start_heartbeat
from kvferry.cluster.liveness.heartbeat import Contact
from kvferry.cluster.liveness.observer import Observer
from kvferry.cluster.manager_actor import ManagerActor, ManagerSpec
from kvferry.cluster.messages import Abort, GetStatus, Move, ReadUnits, ReplicaStatus, Retire
from kvferry.cluster.replica.engine_loop import EngineLoop
from kvferry.cluster.replica.rank_actors import RankActors
from kvferry.cluster.replica.requests import ReplicaRequests
from kvferry.cluster.tasks import spawn
from kvferry.cluster.tiers.actor import TierActor, connect_tier
from kvferry.engine.cache.messages import Fetch, Grant, Report, Wanted
from kvferry.engine.core import Engine, Link, start_engine
from kvferry.engine.errors import EngineFailure
from kvferry.engine.execution.executor import Executor, in_process
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.params import SamplingParams
from kvferry.engine.request import Limits, Request
from kvferry.engine.sampling.grammars import Grammars
from kvferry.kernels.host import usable_cores
from kvferry.kernels.nvml import GpuLoad, NoDriver, gpu_loads
from kvferry.kernels.portable import AnyUnit

RETRY_SECONDS = 0.2  # before a report goes to a manager that has just failed
WARM_SECONDS = 30.0
PARTING_SECONDS = 10.0
TRIAL_TOKENS = 64

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplicaSpec:
    pool: str
    settings: PoolSettings
    resolved: ResolvedConfig
    identity: bytes
    manager: ManagerSpec
    cache: CacheSettings
    tier_identity: bytes  # names the application's disk folder
    limits: Limits


@contextmanager
def _going_on_without(what: str) -> Iterator[None]:
    try:
        yield
    except (RayError, TimeoutError) as error:
        logger.warning("Going on without %s: %s", what, str(error) or "it took too long")


class Replica:
    """Create it with `start`, and use it from the event loop."""

    def __init__(self, name: str, spec: ReplicaSpec) -> None:
        self.name, self.spec = name, spec
        self.failure: str | None = None
        self.retiring = False
        self._gpus: list[GpuLoad] = []
        self._events = asyncio.get_running_loop()
        self._heartbeat = start_heartbeat(f"replica {name} of pool '{spec.pool}'")
        self._manager = spec.manager.connect()
        self._tier = connect_tier(spec.manager, spec.cache, spec.tier_identity) if spec.cache.has_tiers else None

    async def start(self) -> None:
        ready = [self._manager.call(ManagerActor.forget, [])]
        ready += [self._tier.call(TierActor.put, [])] if self._tier else []
        self._server = RpcServer(
            {
                GetStatus: self._status,
                ReadUnits: self._units,
                Retire: self._retire,
                Abort: lambda **given: self.requests.abort(**given),
                Move: lambda **given: self.requests.move(**given),
            }
        )
        await self._server.open(ray.util.get_node_ip_address())
        engine = await asyncio.to_thread(self._build_engine)
        store = partial(self._tier.call, TierActor.put) if self._tier else None
        self._transfers = KVTransferClient(engine.codec, engine.scheduler.lease.home, store)
        self.loop = EngineLoop(engine, lambda events: self.requests.on_events(events), self._fail_from_thread)
        grammars = partial(Grammars.of, self.spec.resolved.tokenizer_source, self.spec.limits)
        self.requests = ReplicaRequests(self.loop, self.spec.settings.role == "prefill", grammars, self.model_cores())
        if isinstance(engine.executor, RankActors):
            for rank, contact in enumerate(await asyncio.to_thread(engine.executor.contacts)):
                spawn(self._follow_rank(rank, contact))
        self.loop.start()
        for call in ready:
            with _going_on_without("the cache manager or this node's tiers, for now"):
                await asyncio.wrap_future(call)
        await self._warm_up()
        self._heartbeat.follow_loop(self.spec.settings.step_timeout_s)

    def status(self) -> ReplicaStatus:
        engine = self.loop.engine
        return ReplicaStatus(
            name=self.name,
            pool=self.spec.pool,
            pid=os.getpid(),
            rank_pids=engine.executor.pids if isinstance(engine.executor, RankActors) else [],
            address=self._server.address,
            running=len(engine.scheduler.running),
            waiting=len(engine.scheduler.waiting),
            adapters=engine.scheduler.adapters.digests if engine.scheduler.adapters else [],
            max_num_seqs=engine.scheduler.max_num_seqs,
            retiring=self.retiring,
            failure=self.failure,
            counters=asdict(engine.scheduler.counters),
            timings=dict(self.requests.timings),
            gpus=[gpu._asdict() for gpu in self._gpus],
            contact=self._heartbeat.contact,
        )

    async def check_health(self) -> None:
        self.requests.sweep()
        if self.spec.resolved.platform.is_gpu:
            with suppress(NoDriver):
                self._gpus = await asyncio.to_thread(gpu_loads)
        if (seconds := self.loop.seconds_in_step) > self.spec.settings.step_timeout_s:
            self._fail(f"A step has run for {seconds:.0f} s, above step_timeout_s.")
        if self.failure or self.retiring:
            raise EngineFailure(self.failure or "This replica was asked to drain and retire.")

    async def stop(self) -> None:
        """Leave the newest cached blocks with the node's tiers, then go."""
        if self._tier and not self.failure:
            lease = self.loop.engine.scheduler.lease
            lease.leaving = True
            with _going_on_without("saving the last cached blocks"):
                async with asyncio.timeout(PARTING_SECONDS):
                    for _ in range(2):  # a report may be in flight already
                        await asyncio.wrap_future(self.loop.ask(lambda: self.loop.engine.exchange(now=True)))
                        await self._until(lambda: not lease.in_flight)
                    await asyncio.wrap_future(self.loop.ask(lambda: None))
                    await self._until(lambda: not self._transfers.spilling)
        self.loop.stop()
        self._server.close()

    def make_executor(self) -> Executor:
        resolved = self.spec.resolved
        return in_process(resolved) if resolved.settings.in_one_process else RankActors(resolved)

    def model_cores(self) -> int | None:
        """The host's cores, if the model runs on them."""
        return usable_cores() if self.spec.resolved.platform.in_host_memory else None

    def _build_engine(self) -> Engine:
        link = Link(self._send, self._fetch, self._spill, self._server.address, ray.get_runtime_context().get_node_id())
        return start_engine(self.spec.resolved, self.make_executor(), link, self.name, self.spec.identity)

    async def _warm_up(self) -> None:
        """Run one request, which loads the sampling kernels and times prefill. Then fetch the hottest prefixes."""
        engine = self.loop.engine
        scheduler, layout = engine.scheduler, engine.scheduler.lease.layout
        prompt = [0] * min(TRIAL_TOKENS, engine.max_model_len - 1)
        trial = Request("trial", prompt, SamplingParams(max_tokens=1, seed=0), frozenset(), {0: []})
        await asyncio.wrap_future(self.loop.ask(lambda: scheduler.add(trial, cache=False)))
        await self._until(lambda: scheduler.is_idle)
        scheduler.counters = type(scheduler.counters)()
        if not self.spec.resolved.settings.enable_prefix_caching or self.spec.cache.transfers == "never":
            return
        with _going_on_without("a warm cache"):
            async with asyncio.timeout(WARM_SECONDS):
                half = layout.num_blocks * layout.block_size // len(layout.groups) // 2
                hottest = await asyncio.wrap_future(self._manager.call(ManagerActor.hottest, half))
                for keys in hottest[: layout.num_slots // 2] if layout.num_slots else hottest:
                    await asyncio.wrap_future(self.loop.ask(lambda keys=keys: scheduler.prefetch(keys)))  # type: ignore[misc]
                await self._until(lambda: scheduler.is_idle)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.failure:
                raise EngineFailure(self.failure)
            await asyncio.sleep(0.01)

    async def _follow_rank(self, rank: int, contact: Contact) -> None:
        loss = await Observer(contact).until_lost()
        self._fail(f"Rank {rank} (pid {contact.pid} on {contact.host}) is lost: {loss.value}.")

    def _fail_from_thread(self, reason: str) -> None:
        self._events.call_soon_threadsafe(self._fail, reason)

    def _fail(self, reason: str) -> None:
        """End the streams now, so that they go on elsewhere long before Serve replaces this replica."""
        if not self.failure:
            self.failure = reason
            logger.error("Replica %s has failed: %s", self.name, reason)
            self.requests.fail(reason)
            self.loop.stop()

    # The engine's link. Its thread calls these three.

    def _send(self, report: Report) -> "Future[Grant | None]":
        answer: Future[Grant | None] = Future()
        answer.add_done_callback(lambda _: self.loop.wake())

        def settle(call: "Future[Grant | None]") -> None:
            if error := call.exception():
                logger.warning("The cache manager didn't answer (%r). Reporting afresh.", error)
                threading.Timer(RETRY_SECONDS, answer.set_result, [None]).start()
            else:
                answer.set_result(call.result())

        self._manager.call(ManagerActor.handle, report).add_done_callback(settle)
        return answer

    def _fetch(self, order: Fetch) -> None:
        async def fetch() -> None:
            received, speed = None, 0.0
            try:
                received, speed = await self._transfers.fetch(order)
            finally:
                self.loop.post(lambda: self.loop.engine.scheduler.deliver(order, received, speed))

        self._events.call_soon_threadsafe(spawn, fetch())

    def _spill(self, units: list[AnyUnit]) -> None:
        self._events.call_soon_threadsafe(spawn, self._transfers.spill(units))

    # The RPC server's handlers.

    async def _status(self) -> Reply:
        return asdict(self.status()), ()

    async def _units(self, epoch: int, units: list[Any]) -> Reply:
        wanted = [Wanted(group, bytes.fromhex(key), *place) for group, key, *place in units]
        if self.failure:
            return None, ()
        return None, await pack(
            await asyncio.wrap_future(self.loop.ask(lambda: self.loop.engine.export_pinned(epoch, wanted)))
        )

    async def _retire(self) -> Reply:
        self.retiring = True
        return None, ()
