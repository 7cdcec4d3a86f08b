"""The actor that owns a node's tiers, and outlives its replicas."""

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvferry.cluster.config import CacheSettings
from kvferry.cluster.kv_transfer.rpc import Reply, RpcError, RpcServer, call
from kvferry.cluster.manager_actor import ABANDONED_SECONDS, NAMESPACE, ManagerSpec, NamedActor, end_when
from kvferry.cluster.messages import DiscardUnits, ReadUnits
from kvferry.cluster.tasks import spawn
from kvferry.cluster.tiers.storage import DiskTier, HostTier, Tiers
from kvferry.engine.cache.pool import Name

T = TypeVar("T")
SYNC_SECONDS = 2
SPILL_SECONDS = 60  # to read a replica's evicted units

logger = logging.getLogger(__name__)


def connect_tier(manager: ManagerSpec, settings: CacheSettings, model: bytes) -> NamedActor:
    """This node's, for a replica. It lasts at least as long as the calling process."""
    node = ray.get_runtime_context().get_node_id()
    here = NodeAffinitySchedulingStrategy(node, soft=False)
    tier = NamedActor(
        TierActor, f"{manager.name}-tier-{node}", (manager.name, settings, model), scheduling_strategy=here
    )

    def attend() -> None:
        while True:
            time.sleep(SYNC_SECONDS)
            with contextlib.suppress(RayError):
                tier.call(TierActor.attend).result()

    if settings.linger_s:
        threading.Thread(target=attend, daemon=True).start()
    return tier


class TierActor:
    def __init__(self, manager_name: str, settings: CacheSettings, model: bytes) -> None:
        disk = DiskTier(Path(settings.disk_dir), model, settings.disk_size) if settings.disk_dir else None
        self._tiers = Tiers(HostTier(settings.host_size), disk)
        self._worker = ThreadPoolExecutor(1)  # the only thread that touches the tiers
        self._manager_name, self._node = manager_name, ray.get_runtime_context().get_node_id()
        self._server = RpcServer({ReadUnits: self._units, DiscardUnits: self._discard})
        self._epoch: int | None = None
        self._syncing = asyncio.Lock()
        self._heard = self._attended = time.monotonic()
        linger = settings.linger_s or math.inf
        end_when(lambda: time.monotonic() > min(self._heard + ABANDONED_SECONDS, self._attended + linger))
        spawn(self._keep_in_touch())

    async def attend(self) -> None:
        """A replica's sign of life."""
        self._attended = time.monotonic()

    async def put(self, names: list[Name], address: str = "") -> None:
        """Read these units from a replica, and tell the manager. With none, it waits for the tier to be ready."""
        if names:
            try:
                _, units = await call(address, ReadUnits(None, []), SPILL_SECONDS)
                await self._work(self._tiers.put, zip(names, units, strict=True))
            except RpcError as error:
                logger.warning("Evicted blocks didn't reach this node's tiers: %s", error)
        await self._sync()

    async def _units(self, units: list[Any], **_: Any) -> Reply:
        found = await self._work(self._tiers.get, [(group, bytes.fromhex(key)) for group, key, *_ in units])
        if not found:
            spawn(self._sync())  # before the manager orders more of what has gone
        return None, found

    async def _discard(self, names: list[Any]) -> Reply:
        for group, key in names:
            await self._work(self._tiers.discard, (group, bytes.fromhex(key)))
        await self._sync()
        return None, ()

    async def _keep_in_touch(self) -> None:
        while True:
            await self._work(self._tiers.check_disk)
            await self._sync()
            await asyncio.sleep(SYNC_SECONDS)

    async def _sync(self) -> None:
        async with self._syncing:
            if not self._server.address:
                await self._server.open(ray.util.get_node_ip_address())
            added, removed = await self._work(self._tiers.take_changes)
            epoch, self._epoch = self._epoch, None
            if epoch is None:
                added = list(await self._work(self._tiers.names))
            # It never creates the manager: when that is gone for good, so is the application.
            try:
                manager = ray.get_actor(self._manager_name, NAMESPACE)
                self._epoch = await manager.update_tier.remote(
                    self._node, self._server.address, epoch, added, removed, self._tiers.sizes()
                )
                self._heard = time.monotonic()
            except RayTaskError:
                logger.exception("The cache manager couldn't take this node's tiers.")
            except (RayError, ValueError):
                pass

    async def _work(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, function, *arguments)
