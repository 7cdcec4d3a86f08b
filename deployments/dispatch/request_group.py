"""The requests of one call, and their unread events."""

import asyncio
from collections.abc import Callable

from kvferry.cluster.tasks import spawn
from kvferry.deployments.dispatch.request_state import RequestState
from kvferry.deployments.refusals import Unavailable, error_of
from kvferry.engine.request import TokenEvent


class RequestGroup:
    """If one of them fails, they all end."""

    def __init__(self, leave_queue: Callable[[], None], most_unread: int) -> None:
        self._leave_queue, self._most_unread = leave_queue, most_unread
        self._events: list[TokenEvent] = []
        self._failure: Exception | None = None
        self._changed, self._unfinished = asyncio.Event(), 0
        self._queued: set[str] = set()
        self._tasks: list[asyncio.Task[None]] = []

    def add(self, request_id: str, state: RequestState) -> None:
        self._queued.add(request_id)
        self._unfinished += 1
        self._tasks.append(spawn(self._follow(state)))

    async def next_events(self) -> list[TokenEvent]:
        """Empty once all have finished. A failure is raised after the events that came before it."""
        while not self._events and (self._unfinished or self._failure):
            if self._failure:
                raise self._failure
            self._changed.clear()
            await self._changed.wait()
        batch, self._events = self._events, []
        return batch

    def end(self, error: Exception | None = None) -> None:
        self._failure = self._failure or error
        self._changed.set()
        for task in self._tasks:
            task.cancel()
        for request_id in list(self._queued):
            self._dequeue(request_id)

    async def _follow(self, state: RequestState) -> None:
        try:
            await state.run()
        except Exception as error:
            self.end(error)
        self._unfinished -= 1
        self._changed.set()

    def deliver(self, event: TokenEvent) -> None:
        self._dequeue(event.request_id)
        if event.error:
            self.end(error_of(event))
        elif len(self._events) >= self._most_unread:
            self._events.clear()
            self.end(
                Unavailable("The reply was read too slowly, so it was ended. Read it as it comes.", 408, "slow_reader")
            )
        elif not self._failure:
            self._events.append(event)
            self._changed.set()

    def _dequeue(self, request_id: str) -> None:
        if request_id in self._queued:
            self._queued.remove(request_id)
            self._leave_queue()
