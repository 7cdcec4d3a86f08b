"""The cache manager as a Ray actor, and the client that finds it again after it dies."""

import asyncio
import contextlib
import contextvars
import logging
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorDiedError, RayTaskError

from kvferry.cluster.liveness.actors import start_heartbeat
from kvferry.cluster.liveness.heartbeat import Contact
from kvferry.engine.cache.manager import CacheManager, Transfers
from kvferry.engine.cache.messages import Grant, Report
from kvferry.engine.cache.pool import Name
from kvferry.engine.cache.tables import BlockCounts
from kvferry.engine.cache.transfers import Tier

NAMESPACE = "kvferry"
HEAD_NODE = {"node:__internal_head__": 0.001}  # as Serve's controller: an actor elsewhere would keep its node up
ABANDONED_SECONDS = 60
SILENT_TIER_SECONDS = 30
SILENT_REPLICA_SECONDS = 1800  # above any step; the ingress reports a dead replica much sooner
QUIET_REPLICA_SECONDS = 5  # after which the ingress checks that it is still there
REMEMBERED_DEATHS = 1000

logger = logging.getLogger(__name__)


class ManagerView(NamedTuple):
    pid: int
    blocks: dict[str, BlockCounts]  # by replica
    swapped: dict[str, tuple[int, int]]  # by replica: sequences, and their blocks
    tiers: dict[str, dict[str, int]]  # by node: units, host_bytes and disk_bytes
    slots: Mapping[str, BlockCounts] = {}  # of recurrent state, by replica
    contact: Contact | None = None
    quiet: Mapping[str, str] = {}  # the addresses of the replicas that haven't reported lately


class ManagerActor:
    """Detached, so that it outlives every replica. It ends itself once its application has gone quiet."""

    def __init__(self, transfers: Transfers) -> None:
        self._manager = CacheManager(uuid.uuid4().int >> 64, transfers)
        self._replicas_heard: dict[str, float] = {}
        self._tiers_heard: dict[str, float] = {}
        self._tier_sizes: dict[str, dict[str, int]] = {}
        self._heard = time.monotonic()
        self._dead: deque[str] = deque(maxlen=REMEMBERED_DEATHS)
        self._contact = end_when(lambda: time.monotonic() - self._heard > ABANDONED_SECONDS)

    def handle(self, report: Report) -> Grant | None:
        if report.replica in self._dead:  # its node has come back, and it is about to be killed
            return None
        self._heard = self._replicas_heard[report.replica] = time.monotonic()
        return self._manager.handle(report)

    def locate(self, chains: list[list[bytes]]) -> dict[str, int]:
        """One chain of keys for each identity among the pools."""
        return {replica: tokens for keys in chains for replica, tokens in self._manager.locate(keys).items()}

    def hottest(self, tokens: int) -> list[list[bytes]]:
        return self._manager.hot.hottest(tokens)

    def update_tier(
        self, node: str, address: str, epoch: int | None, added: list[Name], removed: list[Name], sizes: dict[str, int]
    ) -> int | None:
        """With no epoch, `added` is all that the tier has. Returns the epoch to send next: None asks for all."""
        tiers = self._manager.tiers
        if epoch is None:
            tiers[node] = Tier(address, set())
        elif epoch != self._manager.epoch or node not in tiers:
            return None
        tiers[node].names.difference_update(removed)
        tiers[node].names.update(added)
        self._tiers_heard[node], self._tier_sizes[node] = time.monotonic(), sizes
        return self._manager.epoch

    def forget(self, replicas: list[str]) -> None:
        """Also the application's sign of life."""
        now = self._heard = time.monotonic()
        self._dead.extend(replicas)
        silent = [name for name, heard in self._replicas_heard.items() if now - heard > SILENT_REPLICA_SECONDS]
        for replica in (*replicas, *silent):
            self._manager.forget(replica)
            self._replicas_heard.pop(replica, None)
        for node in [node for node, heard in self._tiers_heard.items() if now - heard > SILENT_TIER_SECONDS]:
            del self._manager.tiers[node], self._tiers_heard[node], self._tier_sizes[node]

    def view(self) -> ManagerView:
        tables = {name: record.tables for name, record in self._manager.replicas.items()}
        lately = time.monotonic() - QUIET_REPLICA_SECONDS
        return ManagerView(
            pid=os.getpid(),
            blocks={name: each.counts() for name, each in tables.items()},
            swapped={name: (len(each.swapped), len(each.swap.references)) for name, each in tables.items()},
            tiers={
                node: {"units": len(tier.names)} | self._tier_sizes[node] for node, tier in self._manager.tiers.items()
            },
            slots={name: each.slot_counts() for name, each in tables.items() if each.has_state},
            contact=self._contact,
            quiet={name: each.home.address for name, each in tables.items() if self._replicas_heard[name] < lately},
        )


def end_when(abandoned: Callable[[], bool]) -> Contact:
    """End the current actor for good once `abandoned` holds twice running: once may be the end of a pause.

    It also gets a watchdog, which kills it if it hangs. Ray restarts it then.
    """
    context = ray.get_runtime_context()
    actor, heartbeat = context.current_actor, start_heartbeat(f"the actor {context.get_actor_name()}")
    with contextlib.suppress(RuntimeError):  # it has no event loop
        asyncio.get_running_loop().call_soon(heartbeat.follow_loop)

    def watch() -> None:
        strikes = 0
        while strikes < 2:
            time.sleep(5)
            strikes = strikes + 1 if abandoned() else 0
        ray.kill(actor, no_restart=True)

    threading.Thread(target=watch, daemon=True).start()
    return heartbeat.contact


class NamedActor:
    """Calls an actor, creating it if there is none. Any thread may use it."""

    def __init__(self, kind: type, name: str, arguments: tuple[Any, ...], **options: Any) -> None:
        self.name = name
        self._options = {"name": name, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
        self._options |= {"num_cpus": 0, "max_restarts": -1, **options}
        self._options["allow_out_of_order_execution"] = True  # or else one cancelled call blocks all later ones
        self._kind, self._arguments = kind, arguments
        self._actor: Any = None

    def call(self, method: Callable[..., Any], *arguments: Any) -> "Future[Any]":
        """`method` is one of the actor's class."""
        actor: Any = self._actor or ray.remote(self._kind).options(**self._options).remote(*self._arguments)
        self._actor = actor
        # Not Ray's own future: a caller's timeout would cancel that under Ray's feet.
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()

        def relay(call: "Future[Any]") -> None:
            if (error := call.exception()) is None:
                return answer.set_result(call.result())
            if isinstance(error, ActorDiedError):
                self._actor = None
            elif isinstance(error, RayTaskError):  # callers carry on without an answer, which would hide this
                logger.error("%s raised in %s: %s", method.__name__, self.name, error)
            answer.set_exception(error)

        # In a fresh context: Ray would otherwise cancel the call along with the current request.
        contextvars.Context().run(getattr(actor, method.__name__).remote, *arguments).future().add_done_callback(relay)
        return answer


@dataclass(frozen=True)
class ManagerSpec:
    """Enough for any process of the application to reach its cache manager."""

    name: str
    transfers: Transfers

    def connect(self) -> NamedActor:
        # An explicit strategy keeps it out of the caller's placement group.
        return NamedActor(
            ManagerActor, self.name, (self.transfers,), resources=HEAD_NODE, scheduling_strategy="DEFAULT"
        )
