"""A replica's notices for one ingress. One message carries those of all its streams."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from kvferry.cluster.messages import Notice, Opened
from kvferry.engine.errors import EngineFailure

LINGER_SECONDS = 3.0  # an idle stream stays open for the next request; an endless one would block a drain
UNREAD_SECONDS = 60.0  # after which its ingress counts as dead


class Outbox:
    """Use it from the event loop."""

    def __init__(self) -> None:
        self.requests: set[str] = set()  # that will have more notices, or whose blocks wait here
        self.has_reader = False
        self.created = time.monotonic()
        self._notices: list[Notice] = []
        self._due = asyncio.Event()
        self._failure: str | None = None

    @property
    def is_abandoned(self) -> bool:
        return not self.has_reader and time.monotonic() - self.created > UNREAD_SECONDS

    def put(self, notice: Notice) -> None:
        self._notices.append(notice)
        if not isinstance(notice, Opened):  # which can wait for its request's first token
            self._due.set()

    def fail(self, reason: str) -> None:
        self._failure = reason
        self._due.set()

    async def messages(self) -> AsyncIterator[list[Notice]]:
        """Ends when it has been idle for a while."""
        self.has_reader = True
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    await self._due.wait()
            self._due.clear()
            notices, self._notices = self._notices, []
            if notices:
                yield notices
            elif not self.requests and not self._failure:
                return
            if self._failure and not self._notices:
                raise EngineFailure(self._failure)
