"""The HTTP response that carries a resumable stream."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from kvferry.deployments.protocols import named_events
from kvferry.deployments.resuming.stream import Entries

# A comment, since an event would have a number that depends on timing. After an event with an id, the openai package
# takes any blank line for an event, so none follows.
KEEP_ALIVE = b": keep-alive\n"


class ResumableResponse(StreamingResponse):
    """`chunks` are server-sent events that are written from `entries`."""

    def __init__(self, chunks: AsyncIterator[str], entries: Entries) -> None:
        super().__init__(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._chunks, self._entries = chunks, entries

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._entries):  # here, since a client may hang up before the body is asked for
            await super().__call__(scope, receive, send)

    async def stream_response(self, send: Send) -> None:
        async def write(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def keep_alive() -> None:
            with suppress(OSError):  # the client has gone
                while True:
                    await asyncio.sleep(named_events.KEEP_ALIVE_SECONDS)
                    await write(KEEP_ALIVE)

        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        keeping_alive = asyncio.create_task(keep_alive())
        try:
            async for chunk in self._chunks:
                if chunk:
                    await write(chunk.encode())
        finally:
            keeping_alive.cancel()
        await write(b"", more=False)
