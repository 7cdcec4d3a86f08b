"""A reply's chunks as server-sent events, with one write for all that arrived together."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from kvferry.deployments.dispatch.dispatcher import Events
from kvferry.deployments.protocols.bodies import error_body
from kvferry.deployments.protocols.openai.schema import StreamOptions
from kvferry.deployments.protocols.openai.writers import ChoiceWriter, Json
from kvferry.deployments.protocols.resumable import Resumable
from kvferry.deployments.refusals import Refusal
from kvferry.engine.request import TokenEvent

DONE = "data: [DONE]\n\n"

_encode = json.JSONEncoder(separators=(",", ":")).encode


class EventStream(StreamingResponse):
    def __init__(self, batches: Events, writer: ChoiceWriter, options: StreamOptions) -> None:
        events = _plain_events(batches, writer, options)
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._batches = batches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._batches):  # here, since a client may hang up before the body is asked for
            await super().__call__(scope, receive, send)


async def _plain_events(batches: Events, writer: ChoiceWriter, options: StreamOptions) -> AsyncIterator[str]:
    try:
        async for batch in batches:
            yield "".join(_line(_chunk(event, writer, options)) for event in batch)
        ending = _line(writer.chunk([], usage=writer.usage())) if options.include_usage else ""
    except Exception as error:  # the status has been sent
        ending = _line(error_body(Refusal.of(error)))
    yield ending + DONE


async def resumable_events(stream: Resumable, writer: ChoiceWriter, options: StreamOptions) -> AsyncIterator[str]:
    """A chunk holds its id too, since the openai package doesn't show an event's."""
    refusal = None
    try:
        async for batch in stream.entries:
            lines = []
            for position, entry in batch:
                if isinstance(entry, TokenEvent):
                    chunk = _chunk(entry, writer, options)
                elif (refusal := entry.refusal) or not options.include_usage:
                    break
                else:
                    chunk = writer.chunk([], usage=writer.usage())
                if position.number > stream.seen.number:
                    chunk["event_id"] = event_id = stream.event_id(position)
                    lines.append(f"id: {event_id}\n{_line(chunk)}")
            yield "".join(lines)
    except Exception as error:  # the status has been sent
        refusal = Refusal.of(error)
    yield _line(error_body(refusal)) + DONE if refusal else DONE


def _chunk(event: TokenEvent, writer: ChoiceWriter, options: StreamOptions) -> Json:
    piece = writer.piece(writer.reply.read(event))
    if not options.include_usage:
        return writer.chunk([piece])
    return writer.chunk([piece], usage=writer.usage() if options.continuous_usage_stats else None)


def _line(data: Json) -> str:
    return f"data: {_encode(data)}\n\n"
