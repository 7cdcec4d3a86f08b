"""An ingress's resumable streams, kept in step with the journal. A stream is here for as long as it has a reader."""

import asyncio
import copy
import pickle
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from kvferry.cluster.config import LimitSettings
from kvferry.cluster.journal.client import JournalClient
from kvferry.cluster.journal.messages import (
    Adopt,
    Append,
    Forget,
    FromJournal,
    Leave,
    Missing,
    Offer,
    State,
    Watch,
    Yield,
    Yielded,
)
from kvferry.cluster.journal.records import last_entry
from kvferry.deployments.dispatch.dispatcher import Events
from kvferry.deployments.refusals import Refusal
from kvferry.deployments.resuming.entries import START, Position, has_ended
from kvferry.deployments.resuming.stream import INTERRUPTED, INTERRUPTIONS, Entries, Head, Stream
from kvferry.deployments.telemetry.record import current_record
from kvferry.deployments.telemetry.recorder import REQUEST_ID, Recorder
from kvferry.engine.request import Request

ANSWER_SECONDS = 2.0  # that a resuming client waits for the journal, before its stream is generated again
CANCELLED = Refusal(409, "The response was cancelled or deleted.", "cancelled")


class Reader(NamedTuple):
    """Closing its entries lets go of the stream, which aborts it if there is no other reader."""

    head: Head
    entries: Entries


class Streams:
    def __init__(
        self,
        journal: JournalClient,
        submit: Callable[[Sequence[Request]], Awaitable[Events]],
        recorder: Recorder,
        limits: LimitSettings,
        seed: int | None = None,
    ) -> None:
        self._journal, self._submit, self._recorder = journal, submit, recorder
        self._most_unread = limits.max_unread_tokens
        self.seeds = random.Random(seed)  # for streams whose requests bring none
        self.adopt: Callable[[str], object] = lambda name: None  # starts to read a background stream
        self._streams: dict[str, Stream] = {}
        self._to_forget: list[str] = []  # once there is a connection
        self._is_stopping = False
        self._origin = f"{journal.origin}\n".encode()

    async def keep_connected(self) -> None:
        await self._journal.run(self._receive, self._announce)

    def pack(self, head: Head) -> bytes:
        return self._origin + pickle.dumps(head)

    def unpack(self, packed: bytes) -> Head | None:
        """None if it is from another model or release."""
        return Head(*pickle.loads(packed[len(self._origin) :])) if packed.startswith(self._origin) else None

    async def begin(self, name: str, head: Head, batches: Events | None, seen: Position = START) -> Reader:
        """A new stream, or one that the journal has lost. Without `batches`, its requests are submitted here."""
        stream = self._stream(name)
        if is_first := stream.head is None:
            head = head._replace(request_id=current_record().id)
            stream.load(head, self.pack(head), [])
            self._offer(stream)
            stream.run(batches)
        reader = await self._reader(stream, seen)
        if batches and not is_first:  # another client has resumed it meanwhile
            await batches.aclose()
        return reader

    async def find(self, name: str, seen: Position = START) -> Reader | None:
        """None if the journal doesn't have it, or doesn't answer."""
        stream = self._stream(name)
        if not stream.is_ours:
            self._journal.send(Watch(name))
        stream.readers += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    await stream.wait_for(lambda: stream.head or stream.is_missing or not self._journal.is_enabled)
            return await self._reader(stream, seen) if stream.head else None
        finally:
            self._release(stream)

    async def another_reader(self, name: str, seen: Position) -> Reader:
        """Of a stream that has one."""
        return await self._reader(self._streams[name], seen)

    def cancel(self, name: str) -> None:
        if stream := self._streams.get(name):
            stream.end(CANCELLED)

    def forget(self, name: str) -> None:
        if stream := self._streams.get(name):
            self._close(stream, CANCELLED)
        self._journal.send(Forget(name))
        if self._journal.is_enabled and not self._journal.is_connected:
            self._to_forget.append(name)

    def _stream(self, name: str) -> Stream:
        def interrupt(refusal: Refusal) -> None:
            self._is_stopping |= refusal.code == "server_stopping"
            message = f"The stream was interrupted because {INTERRUPTIONS[refusal.code]}. Resume it."
            self._close(stream, Refusal(503, message, INTERRUPTED))

        stream = self._streams.get(name) or Stream(name, self._journal, self._resume, self._most_unread, interrupt)
        self._streams[name], stream.record = stream, current_record()
        return stream

    async def _resume(self, stream: Stream, requests: Sequence[Request]) -> Events:
        """Its tokens count for the call that has resumed it. Without one, it gets a line of its own in the log."""
        assert stream.head
        if stream.record.id and not stream.record.ended:
            stream.record.make_current()
            return await self._submit(requests)
        with self._recorder.recording("resumed stream", {REQUEST_ID: stream.head.request_id}):
            return await self._submit(requests)

    async def _reader(self, stream: Stream, seen: Position) -> Reader:
        async def entries() -> Entries:
            stream.readers += 1
            try:
                yield []
                async for batch in stream.read(seen):
                    yield batch
            finally:
                self._release(stream)

        assert stream.head
        reader = Reader(stream.head._replace(reply=copy.copy(stream.head.reply)), entries())
        await anext(reader.entries)  # closing a generator that hasn't started would run none of it
        return reader

    def _release(self, stream: Stream) -> None:
        stream.readers -= 1
        if not stream.readers:
            self._close(stream, None)

    def _close(self, stream: Stream, refusal: Refusal | None) -> None:
        if self._streams.get(stream.name) is stream:
            del self._streams[stream.name]
            stream.close(refusal)
            self._journal.send(Leave(stream.name, has_ended(stream.entries)))

    def _offer(self, stream: Stream) -> None:
        assert stream.head
        background = stream.head.background is not None
        self._journal.send(Offer(stream.name, stream.packed_head, list(stream.entries), background))

    def _announce(self) -> None:
        for stream in self._streams.values():
            if stream.is_ours:
                self._offer(stream)
            else:
                self._journal.send(Watch(stream.name))
        while self._to_forget:
            self._journal.send(Forget(self._to_forget.pop()))

    def _receive(self, message: FromJournal) -> None:
        if isinstance(message, Adopt) and not self._is_stopping:
            self.adopt(message.name)
        if (stream := self._streams.get(message.name)) is None:
            return
        match message:
            case State(_, packed, entries, runs):
                head = self.unpack(packed)
                assert head, "A journal's name holds its origin."
                stream.load(head, packed, entries)
                if runs:
                    stream.run()
            case Append(_, after, entries) if stream.head and not stream.is_ours:
                if after == last_entry(stream.entries):
                    stream.extend(entries)
            case Yield():
                stream.follow()
                self._journal.send(Yielded(stream.name))
            case Missing():
                stream.is_missing = True
                stream.wake()
                if stream.head and not stream.is_ours:
                    self._offer(stream)
                    stream.run()
            case Forget():
                self._close(stream, CANCELLED)
