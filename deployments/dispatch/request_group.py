"""The requests of one call, and their unread events."""

import asyncio
from collections.abc import Callable
from typing import Self

from kvferry.cluster.tasks import spawn
from kvferry.deployments.dispatch.admission import Share
from kvferry.deployments.dispatch.request_state import RequestState
from kvferry.deployments.refusals import Unavailable, error_of
from kvferry.deployments.telemetry.record import RequestRecord
from kvferry.engine.request import TokenEvent

BATCH_WORK = 1024  # events and prompt logprobs that a protocol writes before the loop gets a turn


class RequestGroup:
    """If one of them fails, they all end. Leaving the context ends them too."""

    def __init__(
        self, places: Share, record: RequestRecord, most_unread: int, on_close: Callable[["RequestGroup"], None]
    ) -> None:
        self.record = record
        self.failure: Exception | None = None
        self._places, self._most_unread, self._on_close = places, most_unread, on_close
        self._events: list[TokenEvent] = []
        self._changed, self._unfinished = asyncio.Event(), 0
        self._queued: set[str] = set()
        self._unheard: set[str] = set()
        self._tasks: list[asyncio.Task[None]] = []

    def add(self, request_id: str, state: RequestState) -> None:
        self._queued.add(request_id)
        self._unheard.add(request_id)
        self._unfinished += 1
        self._tasks.append(spawn(self._follow(state)))

    async def next_events(self) -> list[TokenEvent]:
        """Empty once all have finished. A failure is raised after the events that came before it."""
        if self._events:  # or else a reader with a backlog would never let go of the loop
            await asyncio.sleep(0)
        while not self._events and (self._unfinished or self.failure):
            if self.failure:
                raise self.failure
            self._changed.clear()
            await self._changed.wait()
        count = work = 0
        while count < len(self._events) and work < BATCH_WORK:
            work += 1 + len(self._events[count].prompt_logprobs or ())
            count += 1
        batch, self._events = self._events[:count], self._events[count:]
        return batch

    def end(self, error: Exception | None = None) -> None:
        self.failure = self.failure or error
        self._changed.set()
        for task in self._tasks:
            task.cancel()
        self._queued.clear()
        self._places.resize(0)

    def close(self) -> None:
        self.end()
        self._on_close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _follow(self, state: RequestState) -> None:
        try:
            await state.run()
        except Exception as error:
            self.end(error)
        self._unfinished -= 1
        self._changed.set()

    def deliver(self, event: TokenEvent, leaves_queue: bool) -> None:
        if leaves_queue and event.request_id in self._queued:
            self._queued.remove(event.request_id)
            self._places.resize(len(self._queued))
        if event.error:
            return self.end(error_of(event))
        self.record.count(event, is_first=event.request_id in self._unheard)
        self._unheard.discard(event.request_id)
        if len(self._events) >= self._most_unread:
            self._events.clear()
            self.end(
                Unavailable("The reply was read too slowly, so it was ended. Read it as it comes.", 408, "slow_reader")
            )
        elif not self.failure:
            self._events.append(event)
            self._changed.set()
