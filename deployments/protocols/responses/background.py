"""Responses that run on without a client, until they end or any ingress is told to cancel them."""

import asyncio
from contextlib import aclosing, suppress

from kvferry.cluster.tasks import spawn
from kvferry.deployments.dispatch.dispatcher import Events
from kvferry.deployments.protocols.bodies import Json
from kvferry.deployments.protocols.named_events import NamedEvents
from kvferry.deployments.protocols.responses.storage import Storage
from kvferry.deployments.protocols.responses.writer import ResponseWriter
from kvferry.deployments.refusals import Unavailable

RENEW_SECONDS = 0.5  # so also how long a cancelled response may run on
CANCELLED = {"type": "error", "code": "cancelled", "message": "The response was cancelled or deleted.", "param": None}


class BackgroundResponses:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._running: dict[str, asyncio.Task[None]] = {}
        self._renewing: asyncio.Task[None] | None = None

    def start(self, writer: ResponseWriter, batches: Events, stream: bool) -> NamedEvents:
        """The store has to hold it already. Its events are kept only for a stream, and only while that is read."""
        unread: asyncio.Queue[list[Json] | None] = asyncio.Queue()

        def publish(events: list[Json] | None) -> None:
            if stream:
                unread.put_nowait(events)

        async def run() -> None:
            ending = CANCELLED
            try:
                async with aclosing(batches):
                    async for events in writer.events(batches):
                        publish(events)
                await self._finish(writer.response)
                ending = writer.last_event()
            finally:
                del self._running[writer.id]
                publish([ending])
                publish(None)

        async def read() -> NamedEvents:
            nonlocal stream
            try:
                while (events := await unread.get()) is not None:
                    yield events
            finally:
                stream = False

        self._running[writer.id] = spawn(run())
        if self._renewing is None or self._renewing.done():
            self._renewing = spawn(self._renew())
        return read()

    async def _finish(self, response: Json) -> None:
        with suppress(Unavailable):  # it has been logged, and the store will count the response as lost
            await self._storage.finish(response)

    async def _renew(self) -> None:
        while self._running:
            await asyncio.sleep(RENEW_SECONDS)
            with suppress(Unavailable):
                for name in await self._storage.renew(list(self._running)):
                    if name in self._running:
                        self._running[name].cancel()
