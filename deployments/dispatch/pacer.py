"""Spreads the start of many prompts over many turns of the event loop, so that running streams get theirs."""

import asyncio
from collections.abc import Awaitable, Callable

OF_ALL = 32  # prompts that start in one turn
OF_ONE_CALL = 8
TOKENS = 16_384  # of prompts that take about as long to hash and send as eight short ones


class Pacer:
    def __init__(self) -> None:
        self._all = asyncio.Semaphore(OF_ALL)

    def for_call(self, longest_prompt: int) -> Callable[[], Awaitable[None]]:
        """What each of a call's prompts awaits before an attempt. Calls take turns."""
        own = asyncio.Semaphore(min(OF_ONE_CALL, 1 + TOKENS // longest_prompt))

        async def wait() -> None:
            async with own, self._all:
                await asyncio.sleep(0)

        return wait
