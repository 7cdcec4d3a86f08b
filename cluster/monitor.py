"""What /health, /metrics and /v1/cluster report. It is kept in the background, so reading it waits for no process."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from ray.exceptions import RayError

from kvferry.cluster.config import STAGES
from kvferry.cluster.directory import ANSWER_SECONDS, ReplicaDirectory
from kvferry.cluster.frontends import Frontend
from kvferry.cluster.liveness.actors import until_actor_lost
from kvferry.cluster.liveness.observer import Observer
from kvferry.cluster.manager_actor import ManagerActor, ManagerView
from kvferry.cluster.tasks import Coalesced, spawn
from kvferry.engine.counters import Counters

POLL_SECONDS = 1.0
VIEW_SECONDS = 10.0

logger = logging.getLogger(__name__)


class ClusterMonitor:
    def __init__(
        self, model: str, directory: ReplicaDirectory, frontends: Sequence[Frontend], queued: Callable[[], int]
    ) -> None:
        self.stopping = False
        self._model, self._directory, self._frontends, self._queued = model, directory, frontends, queued
        self._view = ManagerView(0, {}, {}, {})
        self._viewing = Coalesced(self._view_manager)
        self._manager: Observer | None = None

    async def watch(self) -> None:
        """The dispatcher polls the engine replicas, and this polls the rest."""
        while True:
            self._viewing.soon()
            for frontend in self._frontends:
                frontend.listing.soon()
            await asyncio.sleep(POLL_SECONDS)

    async def update_counts(self, seconds: float) -> None:
        """Ask the known replicas and the manager now, and wait this long at most for their answers."""
        await asyncio.wait([self._viewing.soon(), *self._directory.poll()], timeout=seconds)

    async def update(self, seconds: float = ANSWER_SECONDS) -> None:
        """The same, and look for new replicas of every kind."""
        listings = [frontend.listing.soon() for frontend in self._frontends]
        await asyncio.wait([spawn(self._directory.refresh(seconds)), self._viewing.soon(), *listings], timeout=seconds)

    def problems(self) -> list[str]:
        """What keeps a request from being served, or from queueing at a pool that is scaled to zero."""
        problems = ["The server is shutting down."] if self.stopping else []
        problems += [f"The {each.name} doesn't answer." for each in self._frontends if not each.serving]
        if self._manager is None or self._manager.is_suspect:
            problems.append("The cache manager doesn't answer.")
        states = {(replica.status.pool, replica.state) for replica in self._directory.replicas.values()}
        ready = [
            pool
            for name, pool in self._directory.pools.items()
            if (name, "serving") in states or (pool.min_replicas == 0 and (name, "failed") not in states)
        ]
        lacking = [stage for stage in STAGES if not any(pool.does(stage) for pool in ready)]
        return problems + [f"No engine replica is ready to {stage}." for stage in lacking]

    def cluster(self) -> dict[str, Any]:
        """`blocks` is null for a replica that the cache manager can't tell of."""
        directory, view = self._directory, self._view
        replicas = [
            {
                "id": name,
                "pool": replica.status.pool,
                "pid": replica.status.pid,
                "rank_pids": replica.status.rank_pids,
                "state": replica.state,
                "running": replica.status.running,
                "waiting": replica.status.waiting,
                "swapped": view.swapped.get(name, (0, 0))[0],
                "swap_blocks": view.swapped.get(name, (0, 0))[1],
                "blocks": view.blocks[name]._asdict() if name in view.blocks else None,
                "state_slots": view.slots[name]._asdict() if name in view.slots else None,
            }
            for name, replica in directory.replicas.items()
        ]
        gpus = {gpu["uuid"]: gpu for replica in directory.replicas.values() for gpu in replica.status.gpus}
        shown = {"role", "overflow", "min_replicas", "max_replicas"}
        return {
            "model": self._model,
            "pools": {name: pool.model_dump(include=shown) for name, pool in directory.pools.items()},
            "queued": self._queued(),
            "replicas": replicas,
            "replicas_lost": {name: directory.lost[name] for name in directory.pools},
            "gpus": list(gpus.values()),
            "ingress": {"pid": os.getpid()},
            **{f"{each.name}s": [{"pid": contact.pid} for contact in each.serving] for each in self._frontends},
            "cache_manager": {"pid": view.pid or None},
            "tiers": [{"node": node} | sizes for node, sizes in view.tiers.items()],
            "counters": {field.name: 0 for field in fields(Counters)} | directory.counters(),
        }

    async def _view_manager(self) -> None:
        try:
            async with asyncio.timeout(VIEW_SECONDS):
                view: ManagerView = await asyncio.wrap_future(self._directory.manager.call(ManagerActor.view))
        except (RayError, TimeoutError):
            view = ManagerView(self._view.pid, {}, {}, {})
        self._view = view
        self._directory.check_unlisted(view.quiet)
        if view.contact is None:
            return
        if self._manager and self._manager.contact == view.contact:
            self._manager.heard()
        else:
            self._manager = Observer(view.contact)
            spawn(self._follow_manager(self._manager))

    async def _follow_manager(self, observer: Observer) -> None:
        loss = await until_actor_lost(observer)
        logger.warning("Lost the cache manager (pid %d): %s.", observer.contact.pid, loss.value)
        if self._manager is observer:
            self._manager, self._view = None, ManagerView(self._view.pid, {}, {}, {})
