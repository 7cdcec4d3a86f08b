"""A replica's requests: taking them in, sending their events on, and handing them to other replicas."""

import asyncio
import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from kvferry.cluster.kv_transfer.rpc import Reply
from kvferry.cluster.messages import Closed, Moved, Notice, Opened, Phase, Submission
from kvferry.cluster.replica.coalescing import coalesced, gather_seconds
from kvferry.cluster.replica.engine_loop import EngineLoop
from kvferry.cluster.replica.outbox import Outbox
from kvferry.cluster.tasks import spawn
from kvferry.cluster.timings import observe
from kvferry.engine.request import Request, TokenEvent
from kvferry.engine.sampling.grammars import GrammarMatcher, Grammars
from kvferry.engine.sequence import Status
from kvferry.engine.text.detokenizer import CONTEXT_TOKENS

HANDOFF_SECONDS = 60.0  # that a moved request's blocks are kept: two full replicas could be waiting for each other

logger = logging.getLogger(__name__)


class Wait(NamedTuple):
    """For a request's next event."""

    since: float
    first: bool  # on this replica


class ReplicaRequests:
    """Its methods run on the event loop, but for those that say otherwise."""

    def __init__(
        self, loop: EngineLoop, hands_over: bool, grammars: Callable[[], Grammars], model_cores: int | None
    ) -> None:
        self._loop, self._scheduler, self._hands_over = loop, loop.engine.scheduler, hands_over
        self._model_cores = model_cores
        self._grammars, self._compiler = cache(grammars), ThreadPoolExecutor(2)
        self.timings: dict[str, float] = {}
        self._events = asyncio.get_running_loop()
        self._outboxes: defaultdict[str, Outbox] = defaultdict(Outbox)
        self._channel_of: dict[str, str] = {}
        self._handed_off: dict[str, float] = {}  # since when, by request
        self._failure: str | None = None
        # From the engine's thread to the event loop.
        self._lock = threading.Lock()
        self._pending: list[TokenEvent | Moved] = []
        self._ended: list[str] = []
        self._flushed = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._waits: dict[str, Wait] = {}  # by request, in the engine's thread

    def submit(self, submission: Submission) -> None:
        channel, request, phase, handoffs, waited = submission
        outbox = self._outboxes[channel]
        outbox.requests.add(request.id)
        outbox.put(Opened(replace(request, prompt=request.prompt[-CONTEXT_TOKENS:], grammar=None)))
        self._channel_of[request.id] = channel

        since = time.monotonic() - waited

        def add(matchers: dict[int, GrammarMatcher] | None = None) -> None:
            try:
                self._scheduler.add(request, matchers, handoffs)
            except Exception:
                self._scheduler.abort(request.id)
                return self._refuse(request)
            self._waits[request.id] = Wait(since, first=True)
            self._scheduler.counters.migrations += phase is Phase.MIGRATING
            self._scheduler.counters.resumes += phase is Phase.RESUMING

        async def compile_then_add() -> None:
            try:
                matchers = await self._events.run_in_executor(
                    self._compiler, lambda: self._grammars().matchers(request)
                )
            except Exception:
                return self._refuse(request)
            if request.id in self._channel_of:  # or else it was aborted meanwhile
                self._loop.post(lambda: add(matchers))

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
        for request_id, choice in targets:
            if choice is None and (outbox := self._outbox_of(request_id)):
                outbox.put(Closed(request_id))
                self._forget(request_id)
        self._loop.post(lambda: self._abort(targets))
        return None, ()

    async def move(self, request_ids: list[str], only_waiting: bool) -> Reply:
        for request_id in request_ids:
            self._loop.post(partial(self._move, request_id, Phase.NEW if only_waiting else Phase.MIGRATING))
        return None, ()

    def sweep(self) -> None:
        """Let go of what nobody has come for."""
        for channel in [channel for channel, outbox in self._outboxes.items() if outbox.is_abandoned]:
            self._close(channel)
        deadline = time.monotonic() - HANDOFF_SECONDS
        if expired := [(request_id, None) for request_id, since in list(self._handed_off.items()) if since < deadline]:
            self._loop.post(lambda: self._abort(expired))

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
        self._handed_off.pop(request_id, None)

    def _close(self, channel: str) -> None:
        targets = [(request_id, None) for request_id in self._outboxes.pop(channel, Outbox()).requests]
        for request_id, _ in targets:
            self._forget(request_id)
        self._loop.post(lambda: self._abort(targets))

    def _flush_soon(self) -> None:
        wait = self._flushed + gather_seconds(len(self._scheduler.running), self._model_cores) - time.monotonic()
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
        for notice in coalesced(pending):
            if outbox := self._outbox_of(notice.request_id):
                outbox.put(notice)
        for request_id in ended:
            self._forget(request_id)

    # The rest run in the engine's thread.

    def on_events(self, events: list[TokenEvent]) -> None:
        """First and last tokens go at once. The others are gathered, and the event loop is woken once for them."""
        requests = {event.request_id: event.index for event in events}
        finishing = {event.request_id for event in events if event.finish_reason}
        # Most of a step's requests have waited since the same step, and are counted together.
        waits = Counter([(self._waits.get(request_id), index > 0) for request_id, index in requests.items()])
        urgent, now = bool(finishing), time.monotonic()
        for (wait, is_later), count in waits.items():
            if wait:  # the replica's own trial has none
                observe(self.timings, "between_tokens" if is_later else "first_token", now - wait.since, count)
                urgent = urgent or wait.first
        self._waits |= dict.fromkeys(requests.keys() & self._waits.keys(), Wait(now, first=False))
        self._send(events, [each for each in finishing if not self._scheduler.sequences(each)], urgent)
        for request_id in requests if self._hands_over else ():
            sequences = self._scheduler.sequences(request_id)
            if all(sequence.generated and sequence.computed + 1 == len(sequence.tokens) for sequence in sequences):
                self._move(request_id, Phase.HANDED_OVER)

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
        ended = [request_id for request_id, _ in targets if not self._scheduler.holds(request_id)]
        self._send([], ended, urgent=False)

    def _move(self, request_id: str, phase: Phase) -> None:
        """Only a request that still waits moves as a new one."""
        if phase is not Phase.NEW and (events := self._loop.engine.catch_up(request_id)):
            self.on_events(events)
        sequences = self._scheduler.sequences(request_id)
        if not sequences or (phase is Phase.NEW and any(each.status is not Status.WAITING for each in sequences)):
            return
        handoffs = self._loop.engine.hand_off(request_id)
        del self._waits[request_id]
        # Its channel stays open while its blocks wait here, which keeps a draining replica alive.
        held = self._scheduler.holds(request_id)
        if held and phase is not Phase.HANDED_OVER:  # which waits for as long as the decode pool's queue takes
            self._handed_off[request_id] = time.monotonic()
        self._send([Moved(request_id, phase, handoffs)], [] if held else [request_id], urgent=True)
