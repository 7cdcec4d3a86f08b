"""A replica's side of the cache: the blocks and slots leased to it, and what it has yet to tell the manager."""

from array import array
from collections.abc import Collection

from kvferry.engine.cache.changes import Advanced, Change, Drew, Fetched, Filled, Forked, HandedOff, Preempted, Released
from kvferry.engine.cache.keys import STATE
from kvferry.engine.cache.layout import HOLE, CacheLayout
from kvferry.engine.cache.messages import Admission, Ask, Copy, Extent, Grant, Handoff, Home, Report, Snapshot
from kvferry.engine.sequence import BlockTables, Sequence, Status
from kvferry.engine.slot_lease import SlotLease

LOOKAHEAD = 32  # tokens that each sequence can generate without hearing from the manager
PATIENCE = 16  # steps that a change may wait for a report with a better reason
STEPS_BETWEEN_COUNTS = 8  # of the blocks that are needed, while all sequences decode. It is well within LOOKAHEAD


class Lease:
    def __init__(self, replica: str, layout: CacheLayout, home: Home) -> None:
        self.replica, self.layout, self.home = replica, layout, home
        self.epoch = 0
        self.seconds_per_token = 0.0
        self.leaving = False
        self.spare: list[int] = []
        self.slots = SlotLease(layout, self._announce) if layout.num_slots else None
        self.copies: list[Copy] = []  # for the next step
        self.granted = 0  # the last grant that ordered copies
        self.in_flight = False
        self._number = 0
        self._manager_epoch: int | None = None
        self._changes: list[Change] = []
        self._copied = 0
        self._may_skip = False  # the next count of what the running sequences need
        self._steps = 0  # since the last report
        # Asking again is pointless until something is freed or, for a deferred ask, filled.
        self._freed = self._filled = False
        self._short = self._short_of_slots = self._exhausted = self._deferred = False  # from the last grant
        self._urgent = False  # another replica waits for the next report
        self._refused: set[int] = set()
        self._wanted = self._wanted_slots = 0

    @property
    def exhausted(self) -> bool:
        """Whether only a preemption can bring more blocks."""
        return self._exhausted and not self._freed and not self.in_flight

    def settle(self, sequence: Sequence, admission: Admission) -> None:
        """Take a waiting sequence's new tables, and order the import of what it has fetched."""
        tables, groups = sequence.tables, range(len(admission.tables))
        tables.groups = [array("i", table) for table in admission.tables]
        tables.published, tables.shares_last = admission.cached // self.layout.block_size, False
        sequence.computed = sequence.planned = admission.computed
        received, sequence.received, sequence.handoff = sequence.received, None, None
        if received and admission.imports:
            for group, place in admission.imports:
                block = admission.tables[group][place]
                self.copies.append(Copy("import", 0, block, received.blocks[group, place], group))
            firsts = (self.layout.units(group, 0, received.end).start for group in groups)
            tables.whole_from = tuple(-(-first // self.layout.units_per_block) for first in firsts)
        tables.whole_from = tables.whole_from or tuple(0 for _ in groups)
        if self.slots:
            self.slots.settle(sequence, admission)
        if received and admission.imports_state:
            self.copies.append(Copy("import", 0, admission.slot, received.state, STATE))

    def extend(self, sequence: Sequence, tokens: int) -> int:
        """Make room for the sequence's first `tokens` tokens, or as many as the lease allows. Returns how many."""
        tables, size = sequence.tables.groups, self.layout.block_size
        if sequence.tables.shares_last:
            if len(self.spare) < len(tables):
                return 0
            for group, table in enumerate(tables):
                shared = table.pop()
                self.copies.append(Copy("copy", shared, self._draw(sequence, group), group=group))
            sequence.tables.shares_last = False
        while (blocks := min(map(len, tables))) * size < tokens:
            short = [group for group, table in enumerate(tables) if len(table) == blocks]
            if len(self.spare) < len(short):
                return blocks * size
            for group in short:
                self._draw(sequence, group)
        return tokens

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Commit tokens: publish the blocks that are full, then let go of those behind a window."""
        layout, before, sequence.computed = self.layout, sequence.computed, computed
        full = computed // layout.block_size
        if sequence.keys and full > sequence.tables.published:
            keys = sequence.keys.between(
                sequence.tokens, sequence.tables.published * layout.block_size, full * layout.block_size
            )
            self._changes.append(Filled(sequence.id, sequence.tables.published, keys, sequence.tables.whole_from))
            sequence.tables.published, self._filled = full, True
        dropped = False
        for group, table in enumerate(sequence.tables.groups):
            for place in range(layout.first_live(group, before), layout.first_live(group, computed)):
                table[place], dropped = HOLE, True
        if dropped:
            self._let_go(Advanced(sequence.id, computed))
        if self.slots:
            self.slots.advance(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> bool:
        """False if there is no slot for the child's recurrent state."""
        if self.slots:
            if not self.slots.spare:
                return False
            self.copies.append(self.slots.fork(parent, child))
        groups = [table[:] for table in parent.tables.groups]
        partial = parent.computed < len(groups[0]) * self.layout.block_size  # the parent will write in its last block
        child.tables = BlockTables(groups, parent.tables.published, parent.tables.whole_from, shares_last=partial)
        child.computed = child.planned = parent.computed
        self._changes.append(Forked(parent.id, child.id))
        return True

    def preempt(self, sequence: Sequence, intact: bool = True) -> None:
        """One whose state is not `intact` is never swapped out."""
        slot = self.slots.detach(sequence) if self.slots else -1
        self._let_go(Preempted(sequence.id, sequence.computed if intact else 0, slot))

    def hand_off(self, sequence: Sequence) -> Handoff | None:
        """Keep its blocks for another replica, until `release`.

        None if the manager is out of touch, or if a step in flight has taken its recurrent state too far.
        """
        if self._manager_epoch is None or (self.slots and sequence.planned != sequence.computed):
            return None
        slot = self.slots.detach(sequence) if self.slots else -1
        self._changes.append(HandedOff(sequence.id, slot))
        self._urgent = True
        return Handoff(self.replica, self.epoch, self._number + 1, sequence.id, sequence.computed)

    def release(self, sequence: Sequence) -> None:
        if self.slots:
            self.slots.release(sequence)
        self._let_go(Released(sequence.id))

    def fetched(self, sequence: Sequence, bytes_per_second: float) -> None:
        self._let_go(Fetched(sequence.id, bytes_per_second))

    def stepped(self, granted: int, only_decodes: bool = False) -> None:
        """A step has run, and with it the copies of the grants up to this one."""
        self._steps += 1
        self._may_skip = only_decodes and self._steps % STEPS_BETWEEN_COUNTS != 0
        if granted > self._copied:
            self._copied, self._freed = granted, True

    def report(self, running: Collection[Sequence], waiting: list[Sequence], now: bool = False) -> Report | None:
        """The next report, if one is worth its round trip and none is in flight."""
        if self.in_flight:
            return None
        retry = self._freed or (self._deferred and (self._filled or self._steps >= PATIENCE))
        candidates = waiting if self._deferred else waiting[:1]  # only a deferred ask may be overtaken
        ask = any(retry or sequence.id not in self._refused for sequence in candidates)
        tidy = (self._changes or self._freed) and (not running or self._steps >= PATIENCE)
        is_due = now or self._urgent or ask or tidy or self._manager_epoch is None
        may_skip, self._may_skip = self._may_skip, False
        if may_skip and self.spare and not is_due:
            return None
        running = list(running)
        needed = self._blocks_ahead(running)
        low = 0 < needed >= 2 * len(self.spare) and (self._freed or not self._short)
        needed_slots = self.slots.needed(running + waiting) if self.slots else 0
        if self.slots and needed_slots > len(self.slots.spare):
            low = low or self._freed or not self._short_of_slots
        if not (is_due or low):
            return None

        snapshot = None
        if self._manager_epoch is None:
            self.epoch += 1
            self._changes = []
            tables = {sequence.id: [list(table) for table in sequence.tables.groups] for sequence in running}
            slots = [slot for sequence in running for slot in sequence.state.held()]
            slots += self.slots.spare if self.slots else []
            snapshot = Snapshot(self.layout, self.home, tables, list(self.spare), slots)
            for sequence in running:
                sequence.tables.published = 0
        returned, self.spare = self.spare[needed:], self.spare[:needed]
        returned_slots: list[int] = []
        if self.slots:
            returned_slots, self.slots.spare = self.slots.spare[needed_slots:], self.slots.spare[:needed_slots]
            self._wanted_slots = needed_slots - len(self.slots.spare)
        changes, self._changes = self._changes, []
        self._number += 1
        self._wanted, self._refused = needed - len(self.spare), {sequence.id for sequence in waiting}
        self._steps, self._freed, self._filled, self.in_flight = 0, False, False, True
        self._urgent = False
        return Report(
            replica=self.replica,
            epoch=self.epoch,
            manager_epoch=self._manager_epoch,
            number=self._number,
            snapshot=snapshot,
            changes=changes,
            copied_through=self._copied,
            returned=returned,
            wanted=self._wanted,
            asks=[self._ask(sequence) for sequence in waiting],
            seconds_per_token=self.seconds_per_token,
            leaving=self.leaving,
            returned_slots=returned_slots,
            wanted_slots=self._wanted_slots,
        )

    def lose_touch(self) -> None:
        """The report in flight will get no answer. The next one opens a new epoch."""
        self.in_flight, self._manager_epoch = False, None

    def accept(self, grant: Grant) -> bool:
        """Take the answer to the report in flight. False if the grant is stale."""
        if not self.in_flight or (grant.epoch, grant.number) != (self.epoch, self._number):
            return False
        self.in_flight, self._manager_epoch = False, grant.manager_epoch
        self.spare += grant.leased
        if self.slots:
            self.slots.spare += grant.leased_slots
            admitted = sum(1 + len(admission.snapshots) for admission in grant.admissions)
            self._short_of_slots = len(grant.leased_slots) - admitted < self._wanted_slots
        self.copies += grant.copies
        if grant.copies:
            self.granted = grant.number
        self._short, self._exhausted, self._deferred = len(grant.leased) < self._wanted, grant.exhausted, grant.deferred
        self._refused -= {admission.sequence for admission in grant.admissions}
        return True

    def _draw(self, sequence: Sequence, group: int) -> int:
        table, block = sequence.tables.groups[group], self.spare.pop(0)
        self._changes.append(Drew(sequence.id, group, len(table), block))
        table.append(block)
        return block

    def _let_go(self, change: Change) -> None:
        self._changes.append(change)
        self._freed = True

    def _announce(self, change: Change) -> None:
        """A conversation's next turn may come to another replica at any moment."""
        self._let_go(change)
        self._urgent = True

    def _blocks_ahead(self, running: list[Sequence]) -> int:
        needed, size, two_chunks = 0, self.layout.block_size, 2 * self.layout.chunk
        for sequence in running:  # without calls, since it runs for every sequence before every report
            length, soon = len(sequence.tokens), sequence.planned + two_chunks
            reach = (length if length < soon else soon) + LOOKAHEAD
            blocks = -(-(reach if reach < sequence.final_length else sequence.final_length) // size)
            for table in sequence.tables.groups:
                needed += (blocks - len(table) if blocks > len(table) else 0) + sequence.tables.shares_last
        return needed

    def _ask(self, sequence: Sequence) -> Ask:
        has_run, received = sequence.generated or sequence.computed, sequence.received
        return Ask(
            sequence=sequence.id,
            tokens=len(sequence.tokens),
            keys=sequence.keys.between(sequence.tokens, 0, sequence.reusable) if sequence.keys else [],
            purpose="warm" if sequence.request.prefetch else "resume" if has_run else "new",
            may_fetch=sequence.status is Status.WAITING,
            received=received and Extent(received.start, received.end, received.state is not None),
            handoff=sequence.handoff,
            prompt=0 if sequence.request.prefetch else len(sequence.request.prompt),
        )
