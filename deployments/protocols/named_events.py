"""A stream of server-sent events that are named by their `type`, and that is never silent for long."""

import asyncio
import itertools
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from kvferry.deployments.dispatch.dispatcher import Events
from kvferry.deployments.protocols.bodies import Json

NamedEvents = AsyncGenerator[list[Json], None]  # those of one list go out in one write

# Proxies often end a connection after a silent minute, and coding agents after five.
KEEP_ALIVE_SECONDS = 10.0

_encode = json.JSONEncoder(separators=(",", ":")).encode


def written(events: list[Json]) -> str:
    return "".join(f"event: {event['type']}\ndata: {_encode(event)}\n\n" for event in events)


class NamedEventStream(StreamingResponse):
    """It closes `batches` at its end, which aborts the request if the client has gone."""

    def __init__(
        self, events: NamedEvents, keep_alive: Callable[[], list[Json]], batches: Events, numbered: bool = False
    ) -> None:
        super().__init__(self._chunks(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._events, self._keep_alive, self._batches = events, keep_alive, batches
        self._numbers = itertools.count() if numbered else None
        self._next: asyncio.Task[list[Json] | None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:  # here, since a client may hang up before the body is asked for
            await asyncio.shield(self._close())

    async def _chunks(self) -> AsyncIterator[str]:
        while True:
            self._next = asyncio.create_task(self._read())
            await asyncio.wait([self._next], timeout=KEEP_ALIVE_SECONDS)
            while not self._next.done():
                yield self._write(self._keep_alive())
                await asyncio.wait([self._next], timeout=KEEP_ALIVE_SECONDS)
            if (events := self._next.result()) is None:
                return
            yield self._write(events)

    async def _read(self) -> list[Json] | None:
        """Tokens that show nothing, such as hidden thinking, don't break the silence."""
        async for events in self._events:
            if events:
                return events
        return None

    def _write(self, events: list[Json]) -> str:
        if self._numbers:
            events = [event | {"sequence_number": next(self._numbers)} for event in events]
        return written(events)

    async def _close(self) -> None:
        if self._next and self._next.cancel():
            await asyncio.wait([self._next])
        await self._events.aclose()
        await self._batches.aclose()
