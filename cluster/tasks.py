"""Background tasks that outlive the request that started them."""

import asyncio
import contextvars
import logging
from collections.abc import Coroutine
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
