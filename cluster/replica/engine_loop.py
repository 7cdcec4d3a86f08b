"""Runs an engine in a thread of its own, off the replica's event loop."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from kvferry.engine.core import Engine
from kvferry.engine.errors import EngineFailure
from kvferry.engine.heap import frozen_heap
from kvferry.engine.request import TokenEvent

T = TypeVar("T")

HEARTBEAT_SECONDS = 2.0  # between reports at most, so that a restarted manager hears of every replica
STALLED_SECONDS = 0.1  # between reports while work waits for blocks that another replica has pinned
TIMED_PREFILL_TOKENS = 32  # a smaller step's time says little about prefill

logger = logging.getLogger(__name__)


class EngineLoop:
    def __init__(
        self, engine: Engine, on_events: Callable[[list[TokenEvent]], None], on_failure: Callable[[str], None]
    ) -> None:
        """Both callbacks run in the engine's thread."""
        self.engine = engine
        self._on_events, self._on_failure = on_events, on_failure
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._stopped = False
        self._busy_since: float | None = None

    def start(self) -> None:
        threading.Thread(target=self._run, name="kvferry-engine", daemon=True).start()

    @property
    def seconds_in_step(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def post(self, work: Callable[[], object]) -> None:
        """Do it between steps. An error in it fails the engine."""
        self._inbox.put(work)

    def ask(self, work: Callable[[], T]) -> "Future[T]":
        answer: Future[T] = Future()
        answer.set_running_or_notify_cancel()
        self.post(lambda: answer.set_result(work()))
        return answer

    def wake(self) -> None:
        self.post(lambda: None)

    def stop(self) -> None:
        self._stopped = True
        self.wake()

    @frozen_heap()
    def _run(self) -> None:
        engine, reported = self.engine, time.monotonic()
        try:
            while not self._stopped:
                self._busy_since = time.monotonic()
                for _ in range(self._inbox.qsize()):
                    self._inbox.get()()
                events = self._step()
                if events:
                    self._on_events(events)
                patience = STALLED_SECONDS if events is None and not engine.scheduler.is_idle else HEARTBEAT_SECONDS
                if time.monotonic() - reported >= patience:
                    engine.exchange(now=True)
                    reported = time.monotonic()
                if events is None:
                    self._rest(patience)
        except BaseException as error:
            if not self._stopped:
                logger.error("The engine has failed.", exc_info=not isinstance(error, EngineFailure))
                self._on_failure(str(error) if isinstance(error, EngineFailure) else f"A step raised {error!r}.")

    def _step(self) -> list[TokenEvent] | None:
        """Also times prefill, which the manager weighs against fetching."""
        scheduler = self.engine.scheduler
        before, start = scheduler.counters.prefill_tokens, time.monotonic()
        events = self.engine.step()
        if (tokens := scheduler.counters.prefill_tokens - before) >= TIMED_PREFILL_TOKENS:
            measured, lease = (time.monotonic() - start) / tokens, scheduler.lease
            lease.seconds_per_token += (measured - lease.seconds_per_token) / (4 if lease.seconds_per_token else 1)
        return events

    def _rest(self, seconds: float) -> None:
        self._busy_since = None
        try:
            work = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return
        self._busy_since = time.monotonic()
        work()
