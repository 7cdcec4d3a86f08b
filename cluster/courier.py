"""Carries a replica's blocks to and from other processes, while its steps go on."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ray.exceptions import RayError

from kvferry.cluster import dock
from kvferry.cluster.manager_actor import NamedActor
from kvferry.cluster.messages import Luggage
from kvferry.engine.cache.messages import Fetch, Parcel
from kvferry.engine.shipping import Shipping
from kvferry.kernels.portable import BadUnit, Unit

FETCH_SECONDS = 10.0  # and more for its size
SLOWEST_BYTES_PER_SECOND = 50e6
MOST_SPILLING_BYTES = 512 << 20  # on their way to the tier: any more are dropped

logger = logging.getLogger(__name__)


class Courier:
    """A transfer that fails gives no parcel, and the sequence computes its tokens."""

    def __init__(self, shipping: Shipping, unit_bytes: int, tier: NamedActor | None) -> None:
        self._shipping, self._unit_bytes, self._tier = shipping, unit_bytes, tier
        self.spilling = 0  # bytes

    async def fetch(self, order: Fetch) -> tuple[Parcel | None, float]:
        """The parcel, and the bytes a second at which it came."""
        wanted = [(group, key.hex(), block, offset) for group, key, block, offset in order.units]
        start, damaged = time.monotonic(), []

        def unpack(parts: Sequence[bytes]) -> Parcel:
            units, problem = [], None
            for raw, each in zip(parts, order.units, strict=False):
                try:
                    units.append(Unit.from_bytes(raw, self._shipping.identity))
                    if (units[-1].group, units[-1].key) != (each.group, each.key):
                        raise BadUnit("The KV unit belongs to another prefix.")
                except BadUnit as error:
                    problem = error
                    damaged.append((each.group, each.key.hex()))
            if problem:
                raise problem
            return self._shipping.parcel(units, order.start, order.end)

        seconds = self._seconds(len(wanted))
        parcel = await _carry(dock.call(order.address, "units", seconds, epoch=order.epoch, wanted=wanted), unpack)
        if damaged and order.epoch is None:
            await dock.tell(order.address, "discard", names=damaged)
        return parcel, len(wanted) * self._unit_bytes / (time.monotonic() - start) if parcel else 0.0

    async def collect(self, luggage: Luggage, choice: int) -> Parcel | None:
        tokens = luggage.tokens[choice]

        def unpack(parts: Sequence[bytes]) -> Parcel:
            return self._shipping.parcel([Unit.from_bytes(raw, self._shipping.identity) for raw in parts], 0, tokens)

        seconds = self._seconds(len(self._shipping.layout.all_units(0, tokens)))
        return await _carry(
            dock.call(luggage.address, "luggage", seconds, request_id=luggage.request_id, choice=choice), unpack
        )

    async def spill(self, units: list[Unit]) -> None:
        size = len(units) * self._unit_bytes
        if self._tier is None or (self.spilling and self.spilling + size > MOST_SPILLING_BYTES):
            return
        self.spilling += size
        try:
            named = [((unit.group, unit.key), raw) for unit, raw in zip(units, await pack(units), strict=True)]
            await asyncio.wrap_future(self._tier.call("put", named))
        except RayError as error:
            logger.warning("Evicted blocks didn't reach this node's tiers: %s", error)
        finally:
            self.spilling -= size

    def _seconds(self, units: int) -> float:
        return FETCH_SECONDS + units * self._unit_bytes / SLOWEST_BYTES_PER_SECOND


async def pack(units: Sequence[Unit]) -> list[bytes]:
    return await asyncio.to_thread(lambda: [unit.to_bytes() for unit in units])


async def _carry(reply: Awaitable[dock.Reply], unpack: Callable[[Any], Parcel]) -> Parcel | None:
    try:
        return await asyncio.to_thread(unpack, (await reply)[1])
    except (dock.DockError, BadUnit) as error:
        logger.warning("A transfer of KV blocks failed, so they are computed: %s", error)
        return None
