"""The one stream that brings an ingress the text of all its requests on one engine replica."""

import asyncio
import logging
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvferry.cluster.directory import ReplicaEntry
from kvferry.cluster.frontends import Frontend
from kvferry.cluster.kv_transfer import rpc
from kvferry.cluster.messages import Abort, Moved, Submission
from kvferry.cluster.tasks import spawn
from kvferry.engine.request import TokenEvent

# The most in one call. A call costs milliseconds however little it holds.
BATCH_REQUESTS = 256
BATCH_TOKENS = 500_000

logger = logging.getLogger(__name__)


class Lost(Exception):
    """The replica, or the detokenizer on the way from it, has failed."""


@dataclass(eq=False)
class Attempt:
    """The part of a request's life that it spends on one replica."""

    id: str
    sequences: int
    on_event: Callable[[TokenEvent], bool]  # returns whether the request has finished
    brings_kv: bool = False  # by a handoff
    accepted: bool = False
    progressed: "asyncio.Future[None]" = field(default_factory=asyncio.Future)
    ended: "asyncio.Future[Moved | Lost | None]" = field(default_factory=asyncio.Future)

    @property
    def has_kv(self) -> bool:
        return self.brings_kv or self.progressed.done()


class Channel:
    def __init__(self, replica: ReplicaEntry, engine: DeploymentHandle[Any], detokenizer: Frontend) -> None:
        self.id, self.replica = uuid.uuid4().hex, replica
        self.attempts: dict[str, Attempt] = {}
        self.is_broken = False
        self._engine, self._detokenizer = engine, detokenizer
        self._reader: asyncio.Task[None] | None = None
        self._aborts: list[tuple[str, int | None]] = []
        self._unsent: deque[tuple[Attempt, Submission]] = deque()
        self._sender: asyncio.Task[None] | None = None

    def submit(self, submission: Submission, on_event: Callable[[TokenEvent], bool]) -> Attempt:
        """An attempt that the replica declines ends with no outcome."""
        attempt = Attempt(submission.request.id, len(submission.request.choices), on_event, bool(submission.handoffs))
        self.attempts[attempt.id] = attempt
        self.replica.ours += attempt.sequences
        if self._reader is None or self._reader.done():
            self._reader = spawn(self._read())
        self._unsent.append((attempt, submission))
        if self._sender is None or self._sender.done():
            self._sender = spawn(self._send_all())
        return attempt

    def end(self, attempt: Attempt, outcome: Moved | Lost | None = None) -> None:
        if self.attempts.pop(attempt.id, None):
            self.replica.ours -= attempt.sequences
        if not attempt.ended.done():
            attempt.ended.set_result(outcome)

    def abort(self, attempt: Attempt) -> None:
        """Aborts that come together go together."""
        self.end(attempt)
        if not self._aborts:
            spawn(self._send_aborts())
        self._aborts.append((attempt.id, None))

    def fail(self, reason: str) -> None:
        self.is_broken = True
        self.replica.doubt()
        for attempt in list(self.attempts.values()):
            self.end(attempt, Lost(reason))
        if self._reader and self._reader is not asyncio.current_task():
            self._reader.cancel()

    async def _send_all(self) -> None:
        """Submissions that come during one call go together in the next."""
        while self._unsent:
            batch: dict[Attempt, Submission] = {}
            tokens = 0
            while self._unsent and len(batch) < BATCH_REQUESTS and tokens < BATCH_TOKENS:
                attempt, submission = self._unsent.popleft()
                if not attempt.ended.done():
                    batch[attempt] = submission
                    tokens += len(submission.request.prompt)
            if batch:
                await self._send(batch)

    async def _send(self, batch: dict[Attempt, Submission]) -> None:
        accepted = False
        try:
            accepted = await self._engine.submit.remote(list(batch.values()), replica=self.replica.status.name)
        except Exception as error:
            if isinstance(error, RayTaskError) or not isinstance(error, RayError | RayServeException):
                logger.exception("Couldn't submit %d request(s).", len(batch))
            for attempt in batch:
                self.end(attempt, Lost(type(error).__name__))
        for attempt in batch:
            self._settle(attempt, accepted)

    def _settle(self, attempt: Attempt, accepted: bool) -> None:
        attempt.accepted = accepted
        if not attempt.accepted:
            self.replica.doubt()
            self.end(attempt)
        elif attempt.ended.done() and not attempt.progressed.done() and not isinstance(attempt.ended.result(), Moved):
            self.abort(attempt)  # it was given up while on its way

    async def _send_aborts(self) -> None:
        targets, self._aborts = self._aborts, []
        await rpc.tell(self.replica.status.address, Abort(targets))

    async def _read(self) -> None:
        status = self.replica.status
        while self.attempts:  # the replica ends an idle stream, perhaps just as a request is on its way
            known = [attempt for attempt in self.attempts.values() if attempt.accepted]
            stream: Any = self._detokenizer.handle.options(stream=True).stream.remote(
                status.pool, status.name, status.address, self.id
            )
            try:
                async with self._detokenizer.interruptible():
                    async for notices in stream:
                        for notice in notices:
                            self._deliver(notice)
            except asyncio.CancelledError:
                with suppress(Exception):
                    stream.cancel()
                self.fail("The stream was cancelled.")
                raise
            except Exception as error:
                with suppress(Exception):
                    stream.cancel()
                reason = str(error).strip().splitlines()[-1] if str(error).strip() else repr(error)
                logger.warning("The stream from replica %s broke: %s", status.name, reason)
                return self.fail(reason)
            for attempt in known:  # the stream ends only when the replica has none of ours
                self.end(attempt, Lost("The replica dropped the request."))

    def _deliver(self, notice: TokenEvent | Moved) -> None:
        if (attempt := self.attempts.get(notice.request_id)) is None:
            return
        if isinstance(notice, Moved):
            return self.end(attempt, notice)
        if not attempt.progressed.done():
            attempt.progressed.set_result(None)
        if attempt.on_event(notice):
            self.end(attempt)
