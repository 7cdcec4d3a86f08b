"""Moves a replica's blocks to and from other processes, while its steps go on."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from ray.exceptions import RayError

from kvferry.cluster.kv_transfer import rpc
from kvferry.cluster.messages import DiscardUnits, ReadUnits
from kvferry.engine.cache.keys import STATE
from kvferry.engine.cache.messages import Fetch, Home, Read, ReceivedKV
from kvferry.engine.cache.pool import Name
from kvferry.engine.kv_codec import KVCodec
from kvferry.kernels.portable import AnyUnit, BadUnit, read_unit

StoreUnits = Callable[[list[Name], str], Future[Any]]  # has this node's tiers read them from that address

FETCH_SECONDS = 10.0  # and more for its size
SLOWEST_BYTES_PER_SECOND = 50e6
MOST_SPILLING_BYTES = 512 << 20  # on their way to the tier: any more are dropped

logger = logging.getLogger(__name__)


class KVTransferClient:
    """A transfer that fails brings nothing, and the sequence computes its tokens."""

    def __init__(self, codec: KVCodec, home: Home, store: StoreUnits | None) -> None:
        self._codec, self._home, self._store = codec, home, store
        self.spilling = 0  # bytes

    async def fetch(self, order: Fetch) -> tuple[ReceivedKV | None, float]:
        """The KV, and the bytes a second at which it came."""
        size, start = self._size(each.group for read in order.reads for each in read.units), time.monotonic()
        try:
            units = [unit for read in order.reads for unit in await self._read(read)]
            received = await asyncio.to_thread(self._codec.to_blocks, units, order.start, order.end)
        except (rpc.RpcError, BadUnit) as error:
            logger.warning("A transfer of KV blocks failed, so they are computed: %s", error)
            return None, 0.0
        return received, size / (time.monotonic() - start)

    async def spill(self, units: list[AnyUnit]) -> None:
        size = self._size(unit.group for unit in units)
        if self._store is None or (self.spilling and self.spilling + size > MOST_SPILLING_BYTES):
            return
        self.spilling += size
        try:
            await _put(self._store, units)
        except RayError as error:
            logger.warning("Evicted blocks didn't reach this node's tiers: %s", error)
        finally:
            self.spilling -= size

    def _size(self, groups: Iterable[int]) -> int:
        return sum(self._home.state_bytes if group == STATE else self._home.unit_bytes for group in groups)

    async def _read(self, read: Read) -> list[AnyUnit]:
        wanted = [(group, key.hex(), block, offset, tokens) for group, key, block, offset, tokens in read.units]
        seconds = FETCH_SECONDS + self._size(each.group for each in read.units) / SLOWEST_BYTES_PER_SECOND
        _, parts = await rpc.call(read.address, ReadUnits(read.epoch, wanted), seconds)
        if len(parts) != len(wanted):
            raise BadUnit(f"{len(parts)} KV units came where {len(wanted)} were expected.")
        damaged: list[tuple[int, str]] = []
        try:
            return await asyncio.to_thread(self._unpack, read, parts, damaged)
        finally:
            if damaged and read.epoch is None:
                await rpc.tell(read.address, DiscardUnits(damaged))

    def _unpack(self, read: Read, parts: Sequence[bytes], damaged: list[tuple[int, str]]) -> list[AnyUnit]:
        """Every unit is checked, so that all the `damaged` ones are known."""
        units, problem = [], None
        for raw, each in zip(parts, read.units, strict=True):
            try:
                units.append(read_unit(raw, self._codec.identity))
                if (units[-1].group, units[-1].key) != (each.group, each.key):
                    raise BadUnit("The KV unit belongs to another prefix.")
            except BadUnit as error:
                problem = error
                damaged.append((each.group, each.key.hex()))
        if problem:
            raise problem
        return units


async def pack(units: Sequence[AnyUnit]) -> list[bytes]:
    return await asyncio.to_thread(lambda: [unit.to_bytes() for unit in units])


async def _put(store: StoreUnits, units: list[AnyUnit]) -> None:
    """The tier reads them from a socket: an argument of its call would have to fit in Ray's object store."""

    async def read(**_: Any) -> rpc.Reply:
        return None, await pack(units)

    server = rpc.RpcServer({ReadUnits: read})
    await server.open("127.0.0.1")
    with closing(server):
        await asyncio.wrap_future(store([(unit.group, unit.key) for unit in units], server.address))
