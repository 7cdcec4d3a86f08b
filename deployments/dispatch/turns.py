"""Spreads a burst of work over many turns of the event loop, so that running streams get theirs in between."""

import asyncio


class Turns:
    def __init__(self, most: int, within: "Turns | None" = None) -> None:
        """At most `most` tasks go on in one turn. Those of different `Turns` within one take that in rotation."""
        self._places, self._within = asyncio.Semaphore(most), within

    async def take(self) -> None:
        async with self._places:
            await (self._within.take() if self._within else asyncio.sleep(0))
