"""A replica's requests: taking them in, sending their events on, and handing them to other replicas."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any, Literal, NamedTuple

from kvferry.cluster.courier import Courier, pack
from kvferry.cluster.dock import Reply
from kvferry.cluster.engine_loop import EngineLoop
from kvferry.cluster.messages import Closed, Luggage, Moved, Notice, Opened, Submission
from kvferry.cluster.outbox import Outbox
from kvferry.cluster.tasks import spawn
from kvferry.cluster.timings import observe
from kvferry.engine.request import Request, TokenEvent
from kvferry.engine.sampling.grammars import Grammars, Guide
from kvferry.engine.text.detokenizer import CONTEXT_TOKENS
from kvferry.kernels.portable import Unit

GATHER_SECONDS = 0.05  # a message through the graph costs milliseconds of CPU, however few tokens it carries
LUGGAGE_SECONDS = 60.0  # that unclaimed KV is kept

logger = logging.getLogger(__name__)


class Stored(NamedTuple):
    since: float
    units: dict[int, list[Unit]]  # by choice


class Wait(NamedTuple):
    """For a request's next event."""

    since: float
    first: bool  # on this replica


class Traffic:
    """Its methods run on the event loop, but for those that say otherwise."""

    def __init__(
        self, loop: EngineLoop, courier: Courier, address: str, hands_over: bool, grammars: Callable[[], Grammars]
    ) -> None:
        self._loop, self._scheduler, self._courier = loop, loop.engine.scheduler, courier
        self._address, self._hands_over = address, hands_over
        self._grammars, self._compiler = cache(grammars), ThreadPoolExecutor(2)
        self.timings: dict[str, float] = {}
        self._events = asyncio.get_running_loop()
        self._outboxes: defaultdict[str, Outbox] = defaultdict(Outbox)
        self._channel_of: dict[str, str] = {}
        self._luggage: dict[str, Stored] = {}
        self._failure: str | None = None
        # From the engine's thread to the event loop.
        self._lock = threading.Lock()
        self._pending: list[TokenEvent | Moved] = []
        self._ended: list[str] = []
        self._flushed = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._waits: dict[str, Wait] = {}  # by request, in the engine's thread

    def submit(self, submission: Submission) -> None:
        channel, request, cause, luggage, waited = submission
        outbox = self._outboxes[channel]
        outbox.requests.add(request.id)
        outbox.hold(Opened(replace(request, prompt=request.prompt[-CONTEXT_TOKENS:], grammar=None)))
        self._channel_of[request.id] = channel

        since = time.monotonic() - waited

        def add(guides: dict[int, Guide] | None = None) -> None:
            try:
                self._scheduler.add(request, guides)
            except Exception:
                self._scheduler.abort(request.id)
                return self._refuse(request)
            self._waits[request.id] = Wait(since, first=True)
            self._scheduler.counters.migrations += cause == "migration"
            self._scheduler.counters.resumes += cause == "resume"
            for sequence in self._scheduler.sequences(request.id):
                if luggage and sequence.choice in luggage.tokens:
                    sequence.fetching = True
                    self._events.call_soon_threadsafe(spawn, self._collect(luggage, sequence.choice, sequence.id))

        async def compile_then_add() -> None:
            try:
                guides = await self._events.run_in_executor(self._compiler, lambda: self._grammars().guides(request))
            except Exception:
                return self._refuse(request)
            if request.id in self._channel_of:  # or else it was aborted meanwhile
                self._loop.post(lambda: add(guides))

        if request.grammar:
            spawn(compile_then_add())
        else:
            self._loop.post(add)

    async def stream(self, channel: str) -> AsyncIterator[list[Notice]]:
        """When its reader goes, so do the channel's requests."""
        outbox = self._outboxes[channel]
        if self._failure:
            outbox.fail(self._failure)
        try:
            async for notices in outbox.messages():
                yield notices
        finally:
            self._close(channel)

    async def abort(self, targets: list[Any]) -> Reply:
        """Each target is a request's id, and a choice or None for all."""
        for request_id, choice in targets:
            if choice is None and (outbox := self._outbox_of(request_id)):
                outbox.put(Closed(request_id))
                self._forget(request_id)
        self._loop.post(lambda: self._abort(targets))
        return None, ()

    async def move(self, request_ids: list[str], only_waiting: bool) -> Reply:
        for request_id in request_ids:  # one at a time: the first is on its way while the next is exported
            self._loop.post(lambda request_id=request_id: self._move(request_id, "migration", only_waiting))  # type: ignore[misc]
        return None, ()

    async def hand_over(self, request_id: str, choice: int) -> Reply:
        stored = self._luggage[request_id].units
        parts = await pack(stored.pop(choice))
        if not stored:
            self._forget(request_id)
        return None, parts

    def sweep(self) -> None:
        """Let go of what nobody has come for."""
        for channel in [channel for channel, outbox in self._outboxes.items() if outbox.is_abandoned]:
            self._close(channel)
        for request_id, stored in list(self._luggage.items()):
            if time.monotonic() - stored.since > LUGGAGE_SECONDS:
                self._forget(request_id)

    def fail(self, reason: str) -> None:
        self._failure = reason
        self._flush()
        for outbox in self._outboxes.values():
            outbox.fail(reason)

    def _refuse(self, request: Request) -> None:
        """End a request for the exception that is being handled. The ingress has checked it, so the fault is ours."""
        logger.exception("Couldn't take in request %s.", request.id)
        event = TokenEvent(request.id, min(request.choices), 0, [], finish_reason="error", internal_error=True)
        event.error = "The engine couldn't take in the request. See the server's log."
        self._send([event], [request.id], urgent=True)

    def _outbox_of(self, request_id: str) -> Outbox | None:
        return self._outboxes.get(self._channel_of.get(request_id, ""))

    def _forget(self, request_id: str) -> None:
        if outbox := self._outbox_of(request_id):
            outbox.requests.discard(request_id)
        self._channel_of.pop(request_id, None)
        self._luggage.pop(request_id, None)

    def _close(self, channel: str) -> None:
        targets = [(request_id, None) for request_id in self._outboxes.pop(channel, Outbox()).requests]
        for request_id, _ in targets:
            self._forget(request_id)
        self._loop.post(lambda: self._abort(targets))

    async def _collect(self, luggage: Luggage, choice: int, sequence: int) -> None:
        parcel = None
        try:
            parcel = await self._courier.collect(luggage, choice)
        finally:
            self._loop.post(lambda: self._scheduler.deliver(sequence, parcel))

    def _store(self, request_id: str, units: dict[int, list[Unit]]) -> None:
        if request_id in self._channel_of:
            self._luggage[request_id] = Stored(time.monotonic(), units)

    def _flush_soon(self) -> None:
        wait = self._flushed + GATHER_SECONDS - time.monotonic()
        if wait <= 0:
            self._flush()
        elif self._timer is None:
            self._timer = self._events.call_later(wait, self._flush)

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._flushed = None, time.monotonic()
        with self._lock:
            pending, ended, self._pending, self._ended = self._pending, self._ended, [], []
        for notice in pending:
            if outbox := self._outbox_of(notice.request_id):
                outbox.put(notice)
        for request_id in ended:
            self._forget(request_id)

    # The rest run in the engine's thread.

    def on_events(self, events: list[TokenEvent]) -> None:
        """First and last tokens go at once. The others are gathered, and the event loop is woken once for them."""
        requests = {event.request_id for event in events}
        finishing = {event.request_id for event in events if event.finish_reason}
        urgent, now = bool(finishing), time.monotonic()
        for request_id, index in {event.request_id: event.index for event in events}.items():
            if wait := self._waits.get(request_id):  # the replica's own trial has none
                observe(self.timings, "between_tokens" if index else "first_token", now - wait.since)
                urgent, self._waits[request_id] = urgent or wait.first, Wait(now, first=False)
        self._send(events, [each for each in finishing if not self._scheduler.sequences(each)], urgent)
        for request_id in requests if self._hands_over else ():
            sequences = self._scheduler.sequences(request_id)
            if all(sequence.generated and sequence.computed + 1 == len(sequence.tokens) for sequence in sequences):
                self._move(request_id, "handover")

    def _send(self, notices: list[Any], ended: list[str], urgent: bool) -> None:
        for request_id in ended:
            self._waits.pop(request_id, None)
        with self._lock:
            first = not self._pending
            self._pending += notices
            self._ended += ended
        if urgent or first:
            self._events.call_soon_threadsafe(self._flush if urgent else self._flush_soon)

    def _abort(self, targets: list[Any]) -> None:
        for request_id, choice in targets:
            self._scheduler.abort(request_id, choice)
        ended = [request_id for request_id, _ in targets if not self._scheduler.sequences(request_id)]
        self._send([], ended, urgent=False)

    def _move(self, request_id: str, cause: Literal["migration", "handover"], only_waiting: bool = False) -> None:
        sequences = self._scheduler.sequences(request_id)
        untouched = not any(each.id in self._scheduler.running or each.fetching or each.parcel for each in sequences)
        if not sequences or (only_waiting and not untouched):
            return
        packed = self._loop.engine.move_out(request_id)
        del self._waits[request_id]
        luggage = None
        if packed:
            luggage = Luggage(self._address, request_id, {choice: tokens for choice, (tokens, _) in packed.items()})
            self._events.call_soon_threadsafe(
                self._store, request_id, {choice: units for choice, (_, units) in packed.items()}
            )
        moved = Moved(request_id, "new" if only_waiting else cause, luggage)
        self._send([moved], [] if packed else [request_id], urgent=True)
