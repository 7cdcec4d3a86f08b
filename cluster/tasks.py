"""Background tasks that outlive the request that started them."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

logger = logging.getLogger(__name__)
_running: set["asyncio.Task[Any]"] = set()  # the event loop holds its tasks only weakly


def spawn(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """In a fresh context: Serve would otherwise cancel its handle calls along with the current request."""
    task = asyncio.create_task(work, context=contextvars.Context())
    _running.add(task)
    task.add_done_callback(_finish)
    return task


def _finish(task: "asyncio.Task[Any]") -> None:
    _running.discard(task)
    if not task.cancelled() and task.exception():
        logger.error("A background task failed.", exc_info=task.exception())


class Coalesced:
    """Runs a poll on demand, one run at a time. All who ask during a run share the next one."""

    def __init__(self, poll: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._poll, self._turn = poll, asyncio.Lock()
        self._next: asyncio.Task[None] | None = None

    def soon(self) -> "asyncio.Task[None]":
        """A run that has yet to start. Others share it, so wait with `asyncio.wait`, which never cancels it."""
        self._next = self._next or spawn(self._run())
        return self._next

    async def _run(self) -> None:
        async with self._turn:
            self._next = None
            await self._poll()
