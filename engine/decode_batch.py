"""The sequences that only decode, kept from step to step. The ranks are told only what has changed."""

from dataclasses import dataclass
from typing import NamedTuple

from kvferry.engine.cache.layout import HOLE
from kvferry.engine.lease import Lease
from kvferry.engine.plan import Decodes, Joined, Sample, TableChange
from kvferry.engine.request import TokenEvent
from kvferry.engine.sequence import Sequence, Status


@dataclass(eq=False, slots=True)
class Member:
    """A sequence in the batch, with what each step would otherwise work out again."""

    sequence: Sequence
    number: int  # where the ranks keep its tables and sampling state. -1 once it has left
    request_id: str
    stop_ids: frozenset[int]
    prompt_length: int
    end: int  # the position after the last that it computes
    room: int  # the position for which the ranks have no block yet
    sampling: int  # its place in the last step that it ran in


class Committed(NamedTuple):
    events: list[TokenEvent]
    others: list[tuple[Sequence, Sample]]  # that end, or have logprobs. Their tokens have yet to be appended


class DecodeBatch:
    def __init__(self, lease: Lease, size: int) -> None:
        self._lease = lease
        self.members: dict[Sequence, Member] = {}
        self._free = list(reversed(range(size)))
        self._joined: dict[int, Joined] = {}
        self._changes: list[TableChange] = []
        layout = lease.layout
        # The places within a block at which one fills up, or leaves a window.
        self._due = {0, *((spec.window - 1) % layout.block_size for spec in layout.groups if spec.window)}

    def join(self, sequence: Sequence, carried: int | None) -> None:
        """Take a sequence with one token to compute, if there is room. `carried` is the sampling that gives it."""
        position, request = sequence.planned, sequence.request
        if not self._free or self._lease.extend(sequence, position + 1) <= position:
            return
        number, size, prompt_length = self._free.pop(), self._lease.layout.block_size, len(request.prompt)
        room = (position // size + 1) * size
        self.members[sequence] = Member(
            sequence, number, request.id, request.stop_ids, prompt_length, sequence.final_length, room, carried or 0
        )
        history = sequence.tokens[:] if request.params.has_penalties else []
        tables = [table[:] for table in sequence.tables.groups]
        sampling = request.params, sequence.choice, prompt_length, request.stop_ids, history
        self._joined[number] = Joined(number, tables, *sampling, carried, sequence.adapter_slot)
        sequence.status = Status.RUNNING

    def leave(self, sequence: Sequence) -> None:
        if member := self.members.pop(sequence, None):
            self._changes = [change for change in self._changes if change.number != member.number]
            self._joined.pop(member.number, None)
            self._free.append(member.number)
            member.number = -1

    def plan(self) -> tuple[list[Member], Decodes | None]:
        """One more token for each member that has a block for it."""
        members: list[Member] = []
        numbers, positions, token_ids = [], [], []
        for sequence, member in self.members.items():
            position, tokens = sequence.planned, sequence.tokens
            if position == member.end or (position == member.room and not self._grow(member)):
                continue
            numbers.append(member.number)
            positions.append(position)
            token_ids.append(tokens[position] if position < len(tokens) else ~member.sampling)
            sequence.planned, member.sampling = position + 1, len(members)
            members.append(member)
        if not members:
            return [], None
        states = []
        if slots := self._lease.slots:
            states = [slots.plan(each.sequence, at, at + 1) for each, at in zip(members, positions, strict=True)]
        decodes = Decodes(numbers, positions, token_ids, states, list(self._joined.values()), self._changes)
        self._joined, self._changes = {}, []
        return members, decodes

    def commit(self, members: list[Member], samples: list[Sample]) -> Committed:
        events, others = [], []
        size, due, has_state = self._lease.layout.block_size, self._due, self._lease.slots is not None
        for member, sample in zip(members, samples, strict=False):
            if member.number < 0:
                continue  # it has stopped since the step was planned
            sequence, (token, logprobs) = member.sequence, sample
            computed = sequence.computed + 1
            is_plain = not (computed == member.end or logprobs or token in member.stop_ids)
            if is_plain and computed % size not in due and not has_state:
                sequence.computed = computed
            else:
                self.advance(sequence, computed)
            if is_plain:
                sequence.tokens.append(token)
                event = TokenEvent(member.request_id, sequence.choice, computed - member.prompt_length, [token])
                event.cached_tokens = sequence.cached_tokens or 0
                events.append(event)
            else:
                others.append((sequence, sample))
        return Committed(events, others)

    def advance(self, sequence: Sequence, computed: int) -> None:
        """`Lease.advance` for any sequence. The ranks hear of the blocks that a member lets go of."""
        layout, before = self._lease.layout, sequence.computed
        self._lease.advance(sequence, computed)
        if member := self.members.get(sequence):
            for group, spec in enumerate(layout.groups):
                if spec.window:
                    behind = range(layout.first_live(group, before), layout.first_live(group, computed))
                    self._changes += [TableChange(group, member.number, place, HOLE) for place in behind]

    def _grow(self, member: Member) -> bool:
        sequence, size = member.sequence, self._lease.layout.block_size
        if self._lease.extend(sequence, member.room + 1) <= member.room:
            return False
        place, member.room = member.room // size, member.room + size
        for group, table in enumerate(sequence.tables.groups):
            self._changes.append(TableChange(group, member.number, place, table[place]))
        return True
