"""The one stream that brings an ingress the text of all its requests on one engine replica."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvferry.cluster.directory import ReplicaEntry
from kvferry.cluster.kv_transfer import rpc
from kvferry.cluster.messages import Abort, Moved, Submission
from kvferry.cluster.tasks import spawn
from kvferry.engine.request import TokenEvent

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
    def __init__(
        self, replica: ReplicaEntry, engine: DeploymentHandle[Any], detokenizer: DeploymentHandle[Any]
    ) -> None:
        self.id, self.replica = uuid.uuid4().hex, replica
        self.attempts: dict[str, Attempt] = {}
        self.is_broken = False
        self._engine, self._detokenizer = engine, detokenizer
        self._reader: asyncio.Task[None] | None = None
        self._aborts: list[tuple[str, int | None]] = []

    def submit(self, submission: Submission, on_event: Callable[[TokenEvent], bool]) -> Attempt:
        """An attempt that the replica declines ends with no outcome."""
        attempt = Attempt(submission.request.id, len(submission.request.choices), on_event, bool(submission.handoffs))
        self.attempts[attempt.id] = attempt
        self.replica.ours += attempt.sequences
        if self._reader is None or self._reader.done():
            self._reader = spawn(self._read())
        spawn(self._send(attempt, submission))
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
        self.is_broken, self.replica.doubted = True, time.monotonic()
        for attempt in list(self.attempts.values()):
            self.end(attempt, Lost(reason))
        if self._reader and self._reader is not asyncio.current_task():
            self._reader.cancel()

    async def _send(self, attempt: Attempt, submission: Submission) -> None:
        try:
            attempt.accepted = await self._engine.submit.remote(submission, replica=self.replica.status.name)
        except Exception as error:
            if isinstance(error, RayTaskError) or not isinstance(error, RayError | RayServeException):
                logger.exception("Couldn't submit request %s.", attempt.id)
            self.end(attempt, Lost(type(error).__name__))
        if not attempt.accepted:
            self.replica.doubted = time.monotonic()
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
            stream: Any = self._detokenizer.options(stream=True).stream.remote(
                status.pool, status.name, status.address, self.id
            )
            try:
                async for notices in stream:
                    for notice in notices:
                        self._deliver(notice)
            except asyncio.CancelledError:
                with suppress(Exception):
                    stream.cancel()
                self.fail("The stream was cancelled.")
                raise
            except Exception as error:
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
