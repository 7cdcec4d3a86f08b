"""The facts about one request, gathered as it runs. None of them is text from its prompt or reply."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal, NamedTuple

from kvferry.engine.request import TokenEvent

Outcome = Literal["completed", "cancelled", "invalid", "overloaded", "failed"]
Cause = Literal["queue", "handover", "drain", "overflow", "failure"]

CANCELLED = 499  # the status that proxies log for a client that has hung up

_current: ContextVar["RequestRecord | None"] = ContextVar("request_record", default=None)


@dataclass(eq=False)
class AttemptRecord:
    """One prompt's time on one replica."""

    replica: str
    pool: str
    start: float = field(default_factory=time.monotonic)
    end: float | None = None
    cause: Cause | None = None  # why it went on elsewhere
    reason: str | None = None  # of a failure


class Move(NamedTuple):
    source: str
    target: str | None  # None if the request ended before it found another replica
    cause: Cause
    reason: str | None


@dataclass(eq=False)
class RequestRecord:
    """Its times are those of `time.monotonic`. It ends when the last `hold` on it does."""

    id: str = ""
    route: str = ""  # a template, since a path may hold the secret id of a stream
    trace_headers: dict[str, str] = field(default_factory=dict)
    on_end: Callable[["RequestRecord"], None] = lambda _: None
    status: int = 200  # of HTTP, also for gRPC and for an error in the middle of a stream
    error: str | None = None  # its code. Its message may quote the request
    model: str | None = None
    arrived: float = field(default_factory=time.monotonic)
    tokenizing: tuple[float, float] | None = None
    dispatched: float | None = None
    scheduled: float | None = None  # when an engine first ran a step for it
    first_token: float | None = None
    ended: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    finish_reasons: Counter[str] = field(default_factory=Counter)
    attempts: list[list[AttemptRecord]] = field(default_factory=list)  # for each prompt
    _holds: int = 0

    @property
    def outcome(self) -> Outcome:
        if self.status < 400:
            return "completed"
        if self.status in (CANCELLED, 408):
            return "cancelled"
        return "overloaded" if self.status == 429 else "invalid" if self.status < 500 else "failed"

    @property
    def seconds(self) -> float:
        return self.ended - self.arrived

    @property
    def queue_seconds(self) -> float | None:
        return None if self.scheduled is None or self.dispatched is None else self.scheduled - self.dispatched

    @property
    def first_token_seconds(self) -> float | None:
        return None if self.first_token is None else self.first_token - self.arrived

    def replicas(self) -> list[str]:
        return list(dict.fromkeys(attempt.replica for attempts in self.attempts for attempt in attempts))

    def moves(self) -> Counter[Move]:
        """With the number of prompts that made each."""
        moves: Counter[Move] = Counter()
        for attempts in self.attempts:
            for left, entered in zip_longest(attempts, attempts[1:]):
                if left and left.cause:
                    moves[Move(left.replica, entered.replica if entered else None, left.cause, left.reason)] += 1
        return moves

    def fail(self, status: int, error: str | None = None) -> None:
        """The first failure counts: others follow from it. But a fault of ours may be what cancelled it."""
        if self.status < 400 or (self.status == CANCELLED and status >= 500):
            self.status, self.error = status, error

    def count(self, event: TokenEvent, is_first: bool) -> None:
        """`is_first` says that its prompt has had no event before."""
        self.completion_tokens += len(event.token_ids)
        if event.finish_reason:
            self.finish_reasons[event.finish_reason] += 1
        if not is_first:
            return
        self.cached_tokens += event.cached_tokens
        if self.first_token is None:
            self.first_token = time.monotonic()
            self.scheduled = max(self.dispatched or 0.0, self.first_token - event.prefill_seconds)

    def hang_up(self) -> None:
        """The client has gone. If generation has begun, that decides the outcome: it may run on in the background."""
        if self.dispatched is None:
            self.fail(CANCELLED)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """The call holds it, and so does its generation, which may outlive the call."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            if not self._holds and not self.ended:
                self.ended = time.monotonic()
                self.on_end(self)

    def make_current(self) -> None:
        """For the rest of this task, and for the tasks that it starts."""
        _current.set(self)


def current_record() -> RequestRecord:
    """Outside a request, one that is never written."""
    return _current.get() or RequestRecord()
