"""Responses that run on without a client, and whose events any ingress can write again from the journal."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from typing import NamedTuple

from kvferry.cluster.response_store import State, Stored
from kvferry.cluster.tasks import spawn
from kvferry.deployments.dispatch.dispatcher import Events
from kvferry.deployments.processing.reply import Reply
from kvferry.deployments.protocols.bodies import Json
from kvferry.deployments.protocols.named_events import NamedEvents, written
from kvferry.deployments.protocols.responses.items import AnyItem
from kvferry.deployments.protocols.responses.storage import Storage, encode, listed, response_of
from kvferry.deployments.protocols.responses.tools import Toolbox
from kvferry.deployments.protocols.responses.writer import ResponseWriter
from kvferry.deployments.refusals import Refusal, Unavailable
from kvferry.deployments.resuming.entries import START, Ending, Position
from kvferry.deployments.resuming.stream import DIVERGED, INTERRUPTED, Head
from kvferry.deployments.resuming.streams import CANCELLED, Reader, Streams
from kvferry.engine.errors import InvalidRequest

RENEW_SECONDS = 0.5  # so also how long a cancelled response may run on
ID_PREFIX = "resp_"  # the journal has other protocols' streams too
NO_ROOM = (
    "The response store has no room for this background response. "
    "Try again later, leave out background, or raise limits.response_store_size."
)
LOST = {
    "code": "server_error",
    "message": "The response was interrupted, and this server can't generate it again as it was. Create it again.",
}


class Background(NamedTuple):
    """What a response is written and stored from, beside its tokens."""

    echo: Json
    toolbox: Toolbox
    items: bytes  # as the store keeps them


class Replay:
    """One reading of a response, from its first event."""

    def __init__(self, reader: Reader, storage: Storage, streams: Streams) -> None:
        self.head, self.entries = reader
        self.writer = _writer(self.head)
        self.position = START
        self._storage, self._streams = storage, streams

    async def events(self) -> NamedEvents:
        """The response is stored before the last event, since a client may go on from it at once."""
        yield self.writer.first_events()
        async for batch in self.entries:
            self.position, last = batch[-1]
            deltas = (self.writer.reply.read(entry) for _, entry in batch if not isinstance(entry, Ending))
            yield [event for delta in deltas for event in self.writer.write(delta)]
            if isinstance(last, Ending):
                yield [await self._finish(last)]

    async def chunks(self, starting_after: int) -> AsyncIterator[str]:
        number = -1
        try:
            async for events in self.events():
                numbered = list(zip(itertools.count(number + 1), events))
                number += len(events)
                yield written([event | {"sequence_number": n} for n, event in numbered if n > starting_after])
        except Exception as error:  # it isn't part of the stream, so it has the number to resume after
            yield written([_error_event(Refusal.of(error)) | {"sequence_number": max(number, starting_after)}])

    async def record(self, state: State) -> Stored:
        return await _record(state, self.writer.response, self.head, self._streams, self.position)

    async def _finish(self, ending: Ending) -> Json:
        """What the store had settled stands: a cancellation, or the end that another reading stored."""
        state: State = "cancelled" if ending.refusal == CANCELLED else "ended"
        if state == "ended" and ending.refusal:
            self.writer.fail(ending.refusal)
        elif state == "ended" and self.writer.response["completed_at"]:
            self.writer.response = self.writer.response | {"completed_at": ending.time}
        with suppress(Unavailable):  # it has been logged, and the next reading will try again
            stored = await self._storage.finish(self.writer.id, await self.record(state))
            if (state := stored.state) == "ended":
                self.writer.response = await asyncio.to_thread(response_of, stored)
        return self.writer.last_event() if state == "ended" else _error_event(CANCELLED)


class BackgroundResponses:
    """An ingress that has a response's stream also reads it to its end, and then stores the response."""

    def __init__(self, storage: Storage, streams: Streams) -> None:
        self._storage, self._streams = storage, streams
        self._kept: dict[str, Replay] = {}
        self._adopting: set[str] = set()  # the journal asks again while the store is slow
        self._renewing: asyncio.Task[None] | None = None
        streams.adopt = lambda name: spawn(self._adopt(name))

    async def start(
        self, reply: Reply, batches: Events, echo: Json, toolbox: Toolbox, items: Sequence[AnyItem]
    ) -> Replay:
        async with AsyncExitStack() as on_failure:
            on_failure.push_async_callback(batches.aclose)
            background = Background(echo, toolbox, await asyncio.to_thread(listed, reply.name, items))
            head = Head(reply, int(time.time()), background)
            writer = _writer(head)
            if not await self._storage.put(writer.id, await _record("running", writer.response, head, self._streams)):
                raise Unavailable(NO_ROOM, 503, "store_full")
            on_failure.pop_all()
        return await self._replay(await self._streams.begin(writer.id, head, batches), START)

    async def open(self, name: str) -> Replay:
        return await self._find(name) or await self._generate_again(name)

    async def delete(self, name: str) -> None:
        if name.startswith(ID_PREFIX):
            self._streams.forget(name)
        await self._storage.delete(name)

    async def retrieve(self, name: str) -> Json:
        """A response that no ingress runs is started again, in case the journal has lost it too."""
        stored = await self._storage.get(name, whole=False)
        if stored.state == "lost":
            with suppress(InvalidRequest):
                await (await self.open(name)).entries.aclose()
            stored = await self._storage.get(name, whole=False)
        return await asyncio.to_thread(response_of, stored)

    async def _find(self, name: str) -> Replay | None:
        """A client's `starting_after` has no checksum, so the stream is checked against the store's."""
        seen = START
        with suppress(InvalidRequest, Unavailable):  # the store may have died
            seen = Position(*(await self._storage.get(name, whole=False)).progress)
        reader = await self._streams.find(name, seen) if name.startswith(ID_PREFIX) else None
        return await self._replay(reader, seen) if reader else None

    async def _generate_again(self, name: str) -> Replay:
        stored = await self._storage.get(name, whole=True)
        if not stored.head:
            message = "Only a background response can be streamed again. Leave out stream and starting_after."
            raise InvalidRequest(message, "stream")
        status = (await asyncio.to_thread(response_of, stored))["status"]
        if status in ("cancelled", "failed") or (head := self._streams.unpack(stored.head)) is None:
            await self._give_up(name, stored)
            message = "The response's events are no longer kept. Leave out stream and starting_after to get it whole."
            raise InvalidRequest(message, "stream", "events_expired")
        seen = Position(*stored.progress)
        return await self._replay(await self._streams.begin(name, head, None, seen), seen)

    async def _give_up(self, name: str, stored: Stored) -> None:
        """It changes only a response that has yet to end."""
        response = await asyncio.to_thread(response_of, stored) | {"status": "failed", "error": LOST}
        await self._storage.finish(name, stored._replace(state="ended", response=encode(response)))

    async def _adopt(self, name: str) -> None:
        if name not in self._adopting:
            self._adopting.add(name)
            try:
                if replay := await self._find(name):
                    await replay.entries.aclose()
            finally:
                self._adopting.remove(name)

    async def _replay(self, reader: Reader, seen: Position) -> Replay:
        replay = Replay(reader, self._storage, self._streams)
        if (name := replay.writer.id) not in self._kept:
            self._kept[name] = Replay(await self._streams.another_reader(name, seen), self._storage, self._streams)
            spawn(self._keep(name, self._kept[name]))
        if self._renewing is None or self._renewing.done():
            self._renewing = spawn(self._renew())
        return replay

    async def _keep(self, name: str, replay: Replay) -> None:
        async with aclosing(replay.entries):
            try:
                async for _ in replay.events():
                    pass
            except Exception as error:
                code = Refusal.of(error).code
                is_replaced = code == DIVERGED.code and replay.position != START  # by another ingress's run
                if code not in (INTERRUPTED, CANCELLED.code) and not is_replaced:
                    with suppress(Unavailable):
                        await self._give_up(name, await replay.record("running"))
                    self._streams.forget(name)  # or else the journal would ask one ingress after another
            finally:
                del self._kept[name]

    async def _renew(self) -> None:
        while self._kept:
            await asyncio.sleep(RENEW_SECONDS)
            with suppress(Unavailable):
                progress = {name: (each.position.number, each.position.checksum) for name, each in self._kept.items()}
                for name, state in (await self._storage.renew(progress)).items():
                    if state == "cancelled":
                        self._streams.cancel(name)
                    elif state == "deleted":
                        self._streams.forget(name)
                    elif state is None and name in self._kept:  # the store has died
                        await self._storage.put(name, await self._kept[name].record("running"))


def _writer(head: Head) -> ResponseWriter:
    return ResponseWriter(head.reply, head.background.echo, head.background.toolbox, head.created)


async def _record(state: State, response: Json, head: Head, streams: Streams, position: Position = START) -> Stored:
    """With its head, so that the response can be generated again if the journal loses it."""

    def record() -> Stored:
        progress = position.number, position.checksum
        return Stored(state, encode(response), head.background.items, streams.pack(head), progress)

    return await asyncio.to_thread(record)


def _error_event(refusal: Refusal) -> Json:
    return {"type": "error", "code": refusal.code, "message": refusal.message, "param": None}
