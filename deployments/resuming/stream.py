"""One resumable stream at one ingress, which either runs it or follows the ingress that does."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from kvferry.cluster.journal.client import JournalClient
from kvferry.cluster.journal.messages import Append
from kvferry.cluster.journal.records import last_entry
from kvferry.cluster.tasks import spawn
from kvferry.deployments.dispatch.dispatcher import Events
from kvferry.deployments.processing.reply import Reply
from kvferry.deployments.refusals import Refusal, Unavailable
from kvferry.deployments.resuming.entries import (
    START,
    Ending,
    Position,
    Sequencer,
    checksum_of,
    decode,
    ending,
    has_ended,
)
from kvferry.deployments.telemetry.record import current_record
from kvferry.engine.request import Request, TokenEvent

MOST_AT_ONCE = 256  # entries, so that a long replay doesn't hold up the event loop
INTERRUPTED = "stream_interrupted"
# These end a connection, and not the stream.
INTERRUPTIONS = {"server_stopping": "the server is stopping", "slow_reader": "it was read too slowly"}
DIVERGED = Refusal(
    409,
    "The stream can't go on from what you have: that part is no longer in the journal, and generating it again gave "
    "other tokens. Make a new request.",
    "stream_diverged",
)


class Head(NamedTuple):
    """With the entries, all that a stream's reply is written from."""

    reply: Reply
    created: int
    background: Any = None  # what its protocol needs to finish it without a client
    request_id: str = ""  # of the call that began it, for the log


Entries = AsyncGenerator[list[tuple[Position, TokenEvent | Ending]], None]  # each with the position after it
Resume = Callable[["Stream", Sequence[Request]], Awaitable[Events]]


class Stream:
    def __init__(
        self, name: str, journal: JournalClient, resume: Resume, most_unread: int, interrupt: Callable[[Refusal], None]
    ) -> None:
        self.name, self._journal, self._resume = name, journal, resume
        self._most_unread, self._interrupt = most_unread, interrupt
        self.head: Head | None = None
        self.packed_head = b""
        self.entries: list[bytes] = []
        self.readers = 0
        self.record = current_record()  # of its newest reader's call
        self.is_missing = False  # from the journal
        self._run: asyncio.Task[None] | None = None
        self._failure: Refusal | None = None
        self._changed = asyncio.Event()
        self._read = 0  # entries that the fastest reader has had, or that were there before it

    @property
    def is_ours(self) -> bool:
        return self._run is not None

    def load(self, head: Head, packed_head: bytes, entries: list[bytes]) -> None:
        self.follow()
        self.head, self.packed_head, self.entries = head, packed_head, entries
        self._read = max(self._read, len(entries))
        self.wake()

    def run(self, batches: Events | None = None) -> None:
        """Go on from the entries. A new stream comes with the events of its requests."""
        self._run = spawn(self._generate(batches))

    def follow(self) -> None:
        """Abort what is running here."""
        if self._run:
            self._run.cancel()
        self._run = None

    def extend(self, entries: list[bytes]) -> None:
        self.entries += entries
        self.wake()

    def end(self, refusal: Refusal) -> None:
        """For good. Only the ingress that runs it can."""
        if self._run and not has_ended(self.entries):
            self._run.cancel()
            self._append([ending(self.entries, refusal)])

    def close(self, refusal: Refusal | None) -> None:
        """At this ingress. Any reader gets the refusal."""
        self.follow()
        self._failure = refusal
        self.wake()

    def wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def wait_for(self, condition: Callable[[], Any]) -> None:
        while not (self._failure or condition()):
            await self._changed.wait()
        if self._failure:
            raise raised(self._failure)

    async def read(self, seen: Position) -> Entries:
        """From the first entry, since a writer's state comes from them all. The client has had those before `seen`."""
        assert self.head
        await self._reach(seen)
        position, requests = START, self.head.reply.requests
        while True:
            await self._reach(position, beyond=1)  # the journal's entries may have replaced ours meanwhile
            entries = self.entries[position.number : position.number + MOST_AT_ONCE]
            batch = [
                (Position(count, checksum_of(entry)), decode(entry, requests))
                for count, entry in enumerate(entries, start=position.number + 1)
            ]
            position, last = batch[-1]
            self._read = max(self._read, position.number)
            yield batch
            if isinstance(last, Ending):
                return
            if len(batch) == MOST_AT_ONCE:
                await asyncio.sleep(0)

    async def _reach(self, position: Position, beyond: int = 0) -> None:
        """Wait for the entries before a position and some `beyond` it, and check that they lead to it."""
        needed = position.number + beyond
        self._read = max(self._read, position.number)
        await self.wait_for(lambda: len(self.entries) >= needed or has_ended(self.entries))
        if len(self.entries) >= needed and self._leads_to(position):
            return
        assert self.head
        last = decode(self.entries[-1], self.head.reply.requests)
        raise raised(last.refusal if isinstance(last, Ending) and last.refusal else DIVERGED)

    def _leads_to(self, position: Position) -> bool:
        return not position.number or checksum_of(self.entries[position.number - 1]) == position.checksum

    async def _generate(self, batches: Events | None) -> None:
        assert self.head
        requests, refusal = self.head.reply.requests, None
        if has_ended(self.entries):
            return
        try:
            if batches is None:
                sequencer = await asyncio.to_thread(Sequencer, requests, list(self.entries))
                if unfinished := sequencer.unfinished():
                    batches = await self._resume(self, unfinished)
            else:
                sequencer = Sequencer(requests)
            if batches is not None:
                await self._journal_events(batches, sequencer)
        except Exception as error:
            refusal = Refusal.of(error)
        if refusal and refusal.code in INTERRUPTIONS:
            self._interrupt(refusal)
        else:
            self._append([ending(self.entries, refusal)])

    async def _journal_events(self, batches: Events, sequencer: Sequencer) -> None:
        async with aclosing(batches):
            async for batch in batches:
                if len(self.entries) - self._read > self._most_unread:
                    raise Unavailable("The reply was read too slowly.", 408, "slow_reader")
                if entries := sequencer.add(batch):
                    self._append(entries)

    def _append(self, entries: list[bytes]) -> None:
        """The journal's copy leaves before a reader wakes."""
        self._journal.send(Append(self.name, last_entry(self.entries), entries))
        self.extend(entries)


def raised(refusal: Refusal) -> Unavailable:
    return Unavailable(refusal.message, refusal.status, refusal.code)
