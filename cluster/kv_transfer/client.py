"""Moves a replica's blocks to and from other processes, while its steps go on."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from ray.exceptions import RayError

from kvferry.cluster.kv_transfer import rpc
from kvferry.cluster.messages import DiscardUnits, ReadUnits
from kvferry.engine.cache.messages import Fetch, ReceivedKV
from kvferry.engine.cache.pool import Name
from kvferry.engine.kv_codec import KVCodec
from kvferry.kernels.portable import BadUnit, Unit

StoreUnits = Callable[[list[tuple[Name, bytes]]], Future[Any]]  # in this node's tiers

FETCH_SECONDS = 10.0  # and more for its size
SLOWEST_BYTES_PER_SECOND = 50e6
MOST_SPILLING_BYTES = 512 << 20  # on their way to the tier: any more are dropped

logger = logging.getLogger(__name__)


class KVTransferClient:
    """A transfer that fails brings nothing, and the sequence computes its tokens."""

    def __init__(self, codec: KVCodec, unit_bytes: int, store: StoreUnits | None) -> None:
        self._codec, self._unit_bytes, self._store = codec, unit_bytes, store
        self.spilling = 0  # bytes

    async def fetch(self, order: Fetch) -> tuple[ReceivedKV | None, float]:
        """The KV, and the bytes a second at which it came."""
        wanted = [(group, key.hex(), block, offset, tokens) for group, key, block, offset, tokens in order.units]
        size, start = len(wanted) * self._unit_bytes, time.monotonic()
        damaged: list[tuple[int, str]] = []
        try:
            seconds = FETCH_SECONDS + size / SLOWEST_BYTES_PER_SECOND
            _, parts = await rpc.call(order.address, ReadUnits(order.epoch, wanted), seconds)
            return await asyncio.to_thread(self._unpack, order, parts, damaged), size / (time.monotonic() - start)
        except (rpc.RpcError, BadUnit) as error:
            logger.warning("A transfer of KV blocks failed, so they are computed: %s", error)
        if damaged and order.epoch is None:
            await rpc.tell(order.address, DiscardUnits(damaged))
        return None, 0.0

    async def spill(self, units: list[Unit]) -> None:
        size = len(units) * self._unit_bytes
        if self._store is None or (self.spilling and self.spilling + size > MOST_SPILLING_BYTES):
            return
        self.spilling += size
        try:
            named = [((unit.group, unit.key), raw) for unit, raw in zip(units, await pack(units), strict=True)]
            await asyncio.wrap_future(self._store(named))
        except RayError as error:
            logger.warning("Evicted blocks didn't reach this node's tiers: %s", error)
        finally:
            self.spilling -= size

    def _unpack(self, order: Fetch, parts: Sequence[bytes], damaged: list[tuple[int, str]]) -> ReceivedKV:
        """Every unit is checked, so that all the `damaged` ones are known."""
        units, problem = [], None
        for raw, each in zip(parts, order.units, strict=False):
            try:
                units.append(Unit.from_bytes(raw, self._codec.identity))
                if (units[-1].group, units[-1].key) != (each.group, each.key):
                    raise BadUnit("The KV unit belongs to another prefix.")
            except BadUnit as error:
                problem = error
                damaged.append((each.group, each.key.hex()))
        if problem:
            raise problem
        return self._codec.to_blocks(units, order.start, order.end)


async def pack(units: Sequence[Unit]) -> list[bytes]:
    return await asyncio.to_thread(lambda: [unit.to_bytes() for unit in units])
