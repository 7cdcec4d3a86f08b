"""Keeps work that grows with a request's size off the ingress's event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Sizes are in bytes of JSON, or in what takes about as long.
SMALL = 16 << 10  # takes less time to do than to pass to a thread
LARGE = 1 << 20
SHORTEST_REST = 0.04  # seconds
SWITCH_SECONDS = 0.001  # the longest that an event loop waits for a thread's Python code to let it run


class RestingThread:
    """It rests for as long as it has worked.

    A parser keeps the interpreter's lock until it is done, so parsers that ran back to back would starve the loop.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._rested = 0.0  # when it will have had its rest

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._run, work)

    def _run(self, work: Callable[[], T]) -> T:
        if (rest := self._rested - time.monotonic()) > SHORTEST_REST:
            time.sleep(rest)
        start, used = time.monotonic(), time.thread_time()
        try:
            return work()
        finally:
            self._rested = max(self._rested, start) + 2 * (time.thread_time() - used)


_usual, _large = RestingThread(), RestingThread()


async def offloaded(size: int, work: Callable[[], T]) -> T:
    """Large work waits only for other large work."""
    return work() if size <= SMALL else await (_usual if size <= LARGE else _large).run(work)
