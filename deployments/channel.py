"""The one stream that brings an ingress the text of all its requests on one engine replica."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ray.serve.handle import DeploymentHandle

from kvferry.cluster import dock
from kvferry.cluster.fleet import Member
from kvferry.cluster.messages import Moved
from kvferry.cluster.tasks import spawn
from kvferry.engine.request import TokenEvent

logger = logging.getLogger(__name__)


class Lost(Exception):
    """The replica, or the detokenizer on the way from it, has failed."""


@dataclass(eq=False)
class Leg:
    """The part of a request's life that it spends on one replica."""

    id: str
    sequences: int
    on_event: Callable[[TokenEvent], bool]  # returns whether the request has finished
    accepted: bool = False
    progressed: "asyncio.Future[None]" = field(default_factory=asyncio.Future)
    ended: "asyncio.Future[Moved | Lost | None]" = field(default_factory=asyncio.Future)


class Channel:
    def __init__(self, member: Member, detokenizer: DeploymentHandle[Any]) -> None:
        self.id, self.member = uuid.uuid4().hex, member
        self.legs: dict[str, Leg] = {}
        self.is_broken = False
        self._detokenizer = detokenizer
        self._pump: asyncio.Task[None] | None = None
        self._aborts: list[tuple[str, None]] = []

    def add(self, leg: Leg) -> None:
        self.legs[leg.id] = leg
        self.member.ours += leg.sequences
        if self._pump is None or self._pump.done():
            self._pump = spawn(self._read())

    def end(self, leg: Leg, outcome: Moved | Lost | None = None) -> None:
        if self.legs.pop(leg.id, None):
            self.member.ours -= leg.sequences
        if not leg.ended.done():
            leg.ended.set_result(outcome)

    def abort(self, leg: Leg) -> None:
        """Aborts that come together go together."""
        self.end(leg)
        if not self._aborts:
            spawn(self._send_aborts())
        self._aborts.append((leg.id, None))

    def fail(self, reason: str) -> None:
        self.is_broken, self.member.doubted = True, time.monotonic()
        for leg in list(self.legs.values()):
            self.end(leg, Lost(reason))
        if self._pump and self._pump is not asyncio.current_task():
            self._pump.cancel()

    async def _send_aborts(self) -> None:
        targets, self._aborts = self._aborts, []
        await dock.tell(self.member.status.address, "abort", targets=targets)

    async def _read(self) -> None:
        status = self.member.status
        while self.legs:  # the replica ends an idle stream, perhaps just as a request is on its way
            known = [leg for leg in self.legs.values() if leg.accepted]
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
            for leg in known:  # the stream ends only when the replica has none of ours
                self.end(leg, Lost("The replica dropped the request."))

    def _deliver(self, notice: TokenEvent | Moved) -> None:
        if (leg := self.legs.get(notice.request_id)) is None:
            return
        if isinstance(notice, Moved):
            return self.end(leg, notice)
        if not leg.progressed.done():
            leg.progressed.set_result(None)
        if leg.on_event(notice):
            self.end(leg)
