"""What the ingress knows of the requests that are under way."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from kvferry.cluster.tasks import spawn
from kvferry.deployments.refusals import Unavailable, error_of
from kvferry.engine.request import Request, TokenEvent

CRASHES_BEFORE_ALONE = 2


class Flight:
    """A request and what it has delivered: all that another replica needs to go on with it."""

    def __init__(self, request: Request, deliver: Callable[[TokenEvent], None]) -> None:
        self.request, self._deliver = request, deliver
        self.choices = {choice: list(tokens) for choice, tokens in request.choices.items()}
        self.crashes, self.heard = 0, time.monotonic()
        self._legs = itertools.count()

    def next_leg(self) -> Request:
        """Each leg has an id of its own, so that nothing from an earlier one can be taken for it."""
        choices = {choice: list(tokens) for choice, tokens in self.choices.items()}
        alone = self.crashes >= CRASHES_BEFORE_ALONE
        return replace(self.request, id=f"{self.request.id}/{next(self._legs)}", choices=choices, alone=alone)

    def on_event(self, event: TokenEvent) -> bool:
        self.crashes, self.heard = 0, time.monotonic()
        self.choices[event.choice] += event.token_ids
        if event.finish_reason:
            del self.choices[event.choice]
        event.request_id = self.request.id
        self._deliver(event)
        return not self.choices


class Party:
    """The requests of one call, and their unread events. If one fails, they all end."""

    def __init__(
        self,
        requests: Sequence[Request],
        fly: Callable[[Flight], Awaitable[None]],
        leave_queue: Callable[[], None],
        most_unread: int,
    ) -> None:
        self._leave_queue, self._most_unread = leave_queue, most_unread
        self._events: list[TokenEvent] = []
        self._failure: Exception | None = None
        self._changed, self._flying = asyncio.Event(), len(requests)
        self._queued = {request.id for request in requests}
        self._tasks = [spawn(self._follow(fly, request)) for request in requests]

    async def next_events(self) -> list[TokenEvent]:
        """Empty once all have finished. A failure is raised after the events that came before it."""
        while not self._events and (self._flying or self._failure):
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

    async def _follow(self, fly: Callable[[Flight], Awaitable[None]], request: Request) -> None:
        try:
            await fly(Flight(request, self._deliver))
        except Exception as error:
            self.end(error)
        self._flying -= 1
        self._changed.set()

    def _deliver(self, event: TokenEvent) -> None:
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
