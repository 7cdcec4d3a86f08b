"""Which adapter is in which slot, and which the ranks keep in host memory. It has no tensors and no clock."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Protocol

from kvferry.engine.adapter import Adapter
from kvferry.engine.request import Request

HALF_LIFE = 512  # requests, after which a use counts half


class AdapterRanks(Protocol):
    """`RankAdapters` on every rank at once."""

    def keep(self, adapters: list[Adapter]) -> dict[str, str | None]: ...

    def fill(self, slot: int, digest: str) -> None: ...


@dataclass(eq=False)
class Slot:
    number: int
    digest: str | None = None
    requests: int = 0  # that hold it


class AdapterSlots:
    """A request takes its adapter's slot before it is admitted, and holds it to its end."""

    def __init__(self, ranks: AdapterRanks, slots: int, kept: int) -> None:
        self._ranks, self._most_kept = ranks, kept
        self._slots = [Slot(number) for number in range(slots)]
        self._held: dict[str, Slot] = {}  # by request
        self._kept: dict[str, Adapter] = {}  # that the ranks have read, by digest
        self._asked: set[str] = set()  # of the ranks, to keep
        self._states: dict[str, str | None] = {}  # their last answer
        self._uses: Counter[str | None] = Counter()
        self._arrivals = 0
        self._is_settled = True  # `assign` would change nothing
        self.waiting: dict[str, Request] = {}  # for a slot

    @property
    def digests(self) -> list[str]:
        """Of the adapters that need no reading. Any thread may read it."""
        return sorted({*self._kept, *(slot.digest for slot in self._slots if slot.digest)})

    def slot_of(self, request: Request) -> int:
        return self._held[request.id].number

    def enter(self, request: Request) -> None:
        self.waiting[request.id], self._is_settled = request, False
        self._uses[_adapter(request).digest] += 1
        self._arrivals += 1
        if self._arrivals % HALF_LIFE == 0:
            self._uses = Counter({digest: uses // 2 for digest, uses in self._uses.items() if uses > 1})

    def leave(self, request: Request) -> None:
        self.waiting.pop(request.id, None)
        if slot := self._held.pop(request.id, None):
            slot.requests -= 1
        self._is_settled = False

    def assign(self) -> list[tuple[Request, str]]:
        """Give out slots in order of priority and arrival. Returns the requests whose adapter can't be read."""
        if self._is_settled:
            return []
        claims, failed = self._claim(), []
        states = self._keep(claims.values())
        self._is_settled = all(adapter.digest in states for adapter in claims.values())
        for slot, adapter in list(claims.items()):
            error = states.get(adapter.digest)
            if adapter.digest not in states or (slot.requests and not error):
                continue
            requests = [each for each in self.waiting.values() if _adapter(each).digest == adapter.digest]
            if error:
                failed += [(request, error) for request in requests]
            else:
                self._ranks.fill(slot.number, adapter.digest)
                slot.digest = adapter.digest
                for request in requests:
                    self._take(slot, request)
            del claims[slot]
            self._is_settled = False
        # This forgets a failure, so that a later request tries again. It may also bring news of the others.
        self._is_settled &= self._keep(claims.values(), poll=False) is states
        return failed

    def _claim(self) -> dict[Slot, Adapter]:
        """Let requests take the slots that have their adapters. Each other adapter claims a slot, while they last.

        No later request may take a claimed slot, so it comes free however busy its adapter is.
        """
        claims: dict[Slot, Adapter] = {}
        filled, claiming = {slot.digest: slot for slot in self._slots}, set()
        for request in sorted(self.waiting.values(), key=lambda each: each.priority):
            adapter = _adapter(request)
            if slot := filled.get(adapter.digest):
                if slot not in claims:
                    self._take(slot, request)
            elif adapter.digest not in claiming and len(claims) < len(self._slots):
                claims[self._least_needed(claims)] = adapter
                claiming.add(adapter.digest)
        return claims

    def _take(self, slot: Slot, request: Request) -> None:
        slot.requests += 1
        self._held[request.id] = slot
        del self.waiting[request.id]

    def _least_needed(self, claimed: Container[Slot]) -> Slot:
        others = (slot for slot in self._slots if slot not in claimed)
        return min(others, key=lambda slot: (slot.requests, slot.digest is not None, self._uses[slot.digest]))

    def _keep(self, wanted: Iterable[Adapter], poll: bool = True) -> dict[str, str | None]:
        """Have the ranks hold these, and the most used of the others. Returns what `RankAdapters.keep` does."""
        adapters = {adapter.digest: adapter for adapter in wanted}
        others = sorted(self._kept.keys() - adapters.keys(), key=lambda digest: (-self._uses[digest], digest))
        adapters |= {digest: self._kept[digest] for digest in others[: self._most_kept]}
        if adapters.keys() != self._asked or (poll and self._states.keys() != self._asked):
            self._asked, self._states = set(adapters), self._ranks.keep(list(adapters.values()))
            self._kept = {digest: adapters[digest] for digest, error in self._states.items() if not error}
        return self._states


def _adapter(request: Request) -> Adapter:
    assert request.adapter
    return request.adapter
