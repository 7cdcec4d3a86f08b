"""The journal's streams: their entries, their budget, and which ingress runs each."""

import random
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from kvferry.cluster.journal.messages import (
    Adopt,
    Append,
    Forget,
    FromIngress,
    FromJournal,
    Leave,
    Missing,
    Offer,
    State,
    Watch,
    Yield,
    Yielded,
)

# What each costs beside its contents.
RECORD_BYTES = 600
ENTRY_BYTES = 50


class Ingress(Protocol):
    def send(self, message: FromJournal) -> None: ...


@dataclass
class Record:
    head: bytes
    background: bool
    entries: list[bytes] = field(default_factory=list)
    size: int = 0
    watchers: list[Ingress] = field(default_factory=list)  # the newest last
    runner: Ingress | None = None  # the one watcher that may append


class Journal:
    """A stream is idle if nobody reads it and it need not run. Only idle streams expire, or make room for others."""

    def __init__(self, budget: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._budget, self._seconds, self._clock = budget, seconds, clock
        self._records: dict[str, Record] = {}
        self._idle: OrderedDict[str, float] = OrderedDict()  # since when, oldest first
        self._busy: set[str] = set()  # the others
        self.ingresses: list[Ingress] = []
        self.size = 0

    def handle(self, ingress: Ingress, message: FromIngress) -> None:
        name, record = message.name, self._records.get(message.name)
        if isinstance(message, Offer):
            return self._offer(ingress, message, record)
        if record is None:
            return ingress.send(Missing(name)) if isinstance(message, Watch | Yielded) else None
        match message:
            case Watch() if ingress is record.runner:  # a second `State` would undo what it has run since the first
                self._join(ingress, name, record)
            case Watch():
                self._watch(ingress, name, record)
            case Append() if ingress is record.runner:
                self._append(ingress, message, record)
            case Yielded() if ingress is record.runner:
                self._appoint(record.watchers[-1], name, record)
            case Leave():
                record.background &= not message.has_ended
                self._leave(ingress, name, record)
            case Forget():
                self._drop(name, message)

    def disconnect(self, ingress: Ingress) -> None:
        self.ingresses.remove(ingress)
        for name in list(self._busy):
            self._leave(ingress, name, self._records[name])

    def sweep(self) -> None:
        """Forget what has expired, and ask for an ingress for each background stream that has none."""
        deadline = self._clock() - self._seconds
        while self._idle and next(iter(self._idle.values())) < deadline:
            self._drop_oldest()
        for name in self._busy if self.ingresses else ():
            if not self._records[name].watchers:
                random.choice(self.ingresses).send(Adopt(name))

    def _offer(self, ingress: Ingress, offer: Offer, record: Record | None) -> None:
        """Two ingresses may have run a stream while one of them was cut off. What the journal has of it stands."""
        name = offer.name
        if record and not offer.entries:  # its ingress tired of waiting for the answer to a `Watch`
            return self._watch(ingress, name, record)
        if record is None:
            record = self._records[name] = Record(offer.head, offer.background, size=RECORD_BYTES + len(offer.head))
            self.size += record.size
        self._join(ingress, name, record)
        known = len(record.entries)
        is_vacant = record.runner in (None, ingress)
        if offer.entries[:known] == record.entries and (is_vacant or len(offer.entries) > known):
            if record.runner and not is_vacant:
                record.runner.send(_state(name, record, runs=False))
            record.runner = ingress
            self._extend(name, record, offer.entries[known:])
        elif is_vacant:
            self._appoint(ingress, name, record)
        else:
            ingress.send(_state(name, record, runs=False))

    def _watch(self, ingress: Ingress, name: str, record: Record) -> None:
        """The newest reader's ingress gets to run the stream, so that its tokens don't pass through the journal."""
        self._join(ingress, name, record)
        if record.runner is None or record.runner is ingress:
            self._appoint(ingress, name, record)
        else:
            ingress.send(_state(name, record, runs=False))
            record.runner.send(Yield(name))

    def _append(self, ingress: Ingress, message: Append, record: Record) -> None:
        if message.after == last_entry(record.entries):
            self._extend(message.name, record, message.entries)
        else:  # they crossed a `State` on its way
            self._appoint(ingress, message.name, record)

    def _extend(self, name: str, record: Record, entries: list[bytes]) -> None:
        for watcher in record.watchers:
            if watcher is not record.runner:
                watcher.send(Append(name, last_entry(record.entries), entries))
        record.entries += entries
        added = sum(map(len, entries)) + ENTRY_BYTES * len(entries)
        record.size += added
        self.size += added
        while self.size > self._budget and self._idle and record.size <= self._budget:
            self._drop_oldest()
        if self.size > self._budget:
            self._drop(name, Missing(name))

    def _join(self, ingress: Ingress, name: str, record: Record) -> None:
        record.watchers = [*(each for each in record.watchers if each is not ingress), ingress]
        self._idle.pop(name, None)
        self._busy.add(name)

    def _leave(self, ingress: Ingress, name: str, record: Record) -> None:
        if ingress not in record.watchers:
            return
        record.watchers.remove(ingress)
        if record.runner is ingress:
            record.runner = None
            if record.watchers:
                self._appoint(record.watchers[-1], name, record)
        if not (record.watchers or record.background):
            self._busy.remove(name)
            self._idle[name] = self._clock()

    def _appoint(self, ingress: Ingress, name: str, record: Record) -> None:
        record.runner = ingress
        ingress.send(_state(name, record, runs=True))

    def _drop_oldest(self) -> None:
        name = next(iter(self._idle))
        self._drop(name, Missing(name))

    def _drop(self, name: str, notice: Missing | Forget) -> None:
        record = self._records.pop(name)
        self._idle.pop(name, None)
        self._busy.discard(name)
        self.size -= record.size
        for watcher in record.watchers:
            watcher.send(notice)


def last_entry(entries: list[bytes]) -> bytes:
    return entries[-1] if entries else b""


def _state(name: str, record: Record, runs: bool) -> State:
    return State(name, record.head, list(record.entries), runs)
