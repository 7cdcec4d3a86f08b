"""Streams that a client resumes by sending its request again, with the id of the last event that it has."""

import hashlib
import random
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple

from kvferry.deployments.gateway import Gateway
from kvferry.deployments.processing.request import InferenceRequest
from kvferry.deployments.resuming.entries import START, Position
from kvferry.deployments.resuming.stream import Entries, Head
from kvferry.engine.errors import InvalidRequest

# A stream's id holds all that the server chose for it, so that it can be generated again without the journal.
EVENT_ID = re.compile(
    r"(?P<stream>(?P<created>[0-9a-f]{8})(?P<seed>[0-9a-f]{16})[0-9a-f]{32})"
    r"\.(?P<count>[0-9]{1,12})\.(?P<checksum>[0-9a-f]{8})"
)


class Resumable(NamedTuple):
    """Write every entry, and send what follows `seen`. Close the entries when the client goes."""

    id: str
    head: Head
    entries: Entries
    seen: Position

    def event_id(self, position: Position) -> str:
        return f"{self.id}.{position.number}.{position.checksum:08x}"


async def open_stream(
    gateway: Gateway, route: str, last_event_id: str, read_request: Callable[[], Awaitable[InferenceRequest]]
) -> Resumable:
    """Without an id, it is a new stream. With one, the request is read only if the journal has lost the stream."""
    streams = gateway.streams
    new_id = f"{int(time.time()):08x}{streams.seeds.getrandbits(64):016x}{secrets.token_hex(16)}.0.00000000"
    if not (parts := EVENT_ID.fullmatch(last_event_id or new_id)):
        message = "The last event id is not one that this server gave. Send it as it came, or leave it out to start."
        raise InvalidRequest(message, code="invalid_event_id")
    name = f"{route} {parts['stream']}"
    seen = Position(int(parts["count"]), int(parts["checksum"], 16)) if last_event_id else START
    reader = await streams.find(name, seen) if last_event_id else None
    if reader is None:
        request = await read_request()
        # Clients show and log a reply's id, so that doesn't give the stream's away.
        reply_name = request.name or hashlib.sha256(name.encode()).hexdigest()[:32]
        reply, batches = await gateway.generate(replace(request, name=reply_name, seeds=random.Random(parts["seed"])))
        reader = await streams.begin(name, Head(reply, int(parts["created"], 16)), batches, seen)
    return Resumable(parts["stream"], reader.head, reader.entries, seen)
