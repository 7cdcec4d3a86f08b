"""The cache manager's authority over one replica: its block tables, sharing, eviction and swap."""

from collections import Counter
from collections.abc import Container, Iterable
from typing import NamedTuple

from kvferry.engine.cache.changes import (
    Advanced,
    Change,
    Drew,
    Fetched,
    Filled,
    Forked,
    HandedOff,
    Preempted,
    Released,
    Snapshotted,
)
from kvferry.engine.cache.keys import KEY_TOKENS, NO_KEY, STATE
from kvferry.engine.cache.layout import HOLE
from kvferry.engine.cache.messages import Admission, Ask, Copy, Grant, Report, Snapshot, Tables, Wanted
from kvferry.engine.cache.pool import BlockPool, Name
from kvferry.engine.cache.prefixes import common_tokens, last_snapshot, longest_prefix
from kvferry.engine.cache.slots import ReplicaSlots

WORTH_WAITING_FOR = 64  # tokens of a prefix that another sequence is already computing


class BlockCounts(NamedTuple):
    total: int
    free: int
    cached: int  # kept only for their prefix
    held: int  # by live sequences


class Swapped(NamedTuple):
    computed: int
    tables: Tables  # of swap blocks
    slot: int | None  # of swap too


class ReplicaTables:
    def __init__(self, snapshot: Snapshot) -> None:
        self.layout, self.home = snapshot.layout, snapshot.home
        self.device, self.swap = BlockPool(self.layout.num_blocks), BlockPool(self.layout.num_swap_blocks)
        self.tables = {sequence: [list(table) for table in tables] for sequence, tables in snapshot.tables.items()}
        self.leased = set(snapshot.spare)
        self.slots = ReplicaSlots(self.layout, snapshot.slots)
        self.has_state = self.layout.num_slots > 0
        self.swapped: dict[int, Swapped] = {}
        self.pins: dict[int, list[tuple[BlockPool, int]]] = {}  # by the grant whose copies use them
        self.exporting = 0  # fetches by other replicas that pin blocks here
        self.handed_off: set[int] = set()  # sequences whose tables are kept for another replica to fetch
        self.promised: dict[int, int] = {}  # blocks that each fetching sequence will need, with one slot
        self._coming: dict[int, set[bytes]] = {}  # keys that each sequence has yet to fill
        held = (block for tables in self.tables.values() for block in _blocks(tables))
        self.device.restore(dict(Counter([*held, *self.leased])))

    def counts(self) -> BlockCounts:
        held = len({block for tables in self.tables.values() for block in _blocks(tables)})
        return BlockCounts(self.device.size, self.device.size - self.device.cached - held, self.device.cached, held)

    def slot_counts(self) -> BlockCounts:
        pool = self.slots.device
        return BlockCounts(pool.size, pool.available - pool.cached, pool.cached, len(pool.references))

    def update(self, report: Report, grant: Grant) -> None:
        """Apply a report's changes, and top up the lease: running sequences come before waiting ones."""
        for number in [number for number in self.pins if number <= report.copied_through]:
            for pool, block in self.pins.pop(number):
                pool.release(block)
        for change in report.changes:
            self._apply(change, grant)
        for block in report.returned:
            self.leased.remove(block)
            self.device.release(block)
        for slot in report.returned_slots:
            self.slots.take_back(slot)
        grant.leased = [self.device.allocate() for _ in range(min(report.wanted, self.device.available))]
        self.leased.update(grant.leased)
        grant.exhausted = len(grant.leased) < report.wanted and not (self.pins or self.exporting or self.handed_off)

    def tokens_in_blocks(self, keys: list[bytes]) -> int:
        return longest_prefix(self.layout, keys, self.device.index, self.layout.block_size)

    def cached_tokens(self, keys: list[bytes], *more_snapshots: Container[Name]) -> int:
        """The longest prefix that has its blocks and, if the model has recurrent state, a snapshot."""
        tokens = self.tokens_in_blocks(keys)
        return last_snapshot(keys, [self.slots.device.index, *more_snapshots], tokens) if self.has_state else tokens

    def locate(self, group: int, keys: list[bytes], unit: int) -> Wanted:
        """Where a unit of a cached prefix lies."""
        per_block = self.layout.units_per_block
        offset = unit % per_block
        return Wanted(group, keys[unit], self.device.index[group, keys[unit - offset + per_block - 1]], offset)

    def locate_handed_off(self, sequence: int, tokens: int, group: int, unit: int) -> Wanted:
        """Where a unit of a sequence with this many tokens lies."""
        place, offset = divmod(unit, self.layout.units_per_block)
        valid = min(KEY_TOKENS, tokens - unit * KEY_TOKENS)
        return Wanted(group, NO_KEY, self.tables[sequence][group][place], offset, valid)

    def is_being_computed(self, ask: Ask, cached: int) -> bool:
        ahead = (cached + max(WORTH_WAITING_FOR, self.layout.block_size)) // KEY_TOKENS - 1
        if ahead >= len(ask.keys) or ask.received or ask.sequence in self.swapped:
            return False
        if self.has_state and not ask.handoff:  # the blocks are of no use without a snapshot
            return self.slots.is_coming(ask.keys[ahead:])
        return any(ask.keys[ahead] in keys for keys in self._coming.values())

    def expect(self, sequence: int, keys: list[bytes]) -> None:
        """Let other sequences wait for these keys, which this one is about to compute or fetch."""
        whole = len(keys) - len(keys) % self.layout.units_per_block
        self._coming[sequence] = set(keys[:whole])

    def has_room(self, ask: Ask, cached: int) -> bool:
        if self.has_state and self.slots.device.available <= len(self.promised):
            return False
        return self.blocks_needed(ask, cached) <= self.device.available - sum(self.promised.values())

    def blocks_needed(self, ask: Ask, cached: int) -> int:
        places, found = self._find(ask, cached)
        return len(places) - sum(block in self.device.references for block in found.values())

    def admit(self, ask: Ask, cached: int, grant: Grant, behind: Iterable[Ask] = ()) -> bool:
        """Give the sequence its tables: from the prefix cache, swap or what it has fetched. False without room.

        `behind` are the asks that follow it.
        """
        layout, swapped = self.layout, self.swapped.get(ask.sequence)
        in_blocks = self.tokens_in_blocks(ask.keys) if self.has_state else cached
        computed = max(cached, swapped.computed if swapped else self._fetched_tokens(ask, in_blocks))
        if not self.has_room(ask, computed):
            return False

        places, found = self._find(ask, computed)
        for block in found.values():  # first, so that no allocation evicts them
            self.device.retain(block)
        tables = [[HOLE] * layout.first_live(group, computed) for group in range(len(layout.groups))]
        imports: list[tuple[int, int]] = []
        for group, place in places:
            if (group, place) in found:
                block = found[group, place]
            else:
                block = self.device.allocate()
                if place < layout.blocks_for(computed) and swapped:
                    copy = Copy("swap_in", swapped.tables[group][place], block, group=group)
                    self._order(copy, grant, self.swap, self.device)
                elif place < layout.blocks_for(computed):
                    imports.append((group, place))
            tables[group].append(block)
        admission = Admission(ask.sequence, computed, cached, [list(table) for table in tables], imports)
        if self.has_state:
            slot, imports_state = self._restore_state(ask, computed, grant)
            snapshots = self.slots.plan_snapshots(ask, computed, self._shared_tokens(ask, in_blocks, behind), grant)
            admission = admission._replace(slot=slot, imports_state=imports_state, snapshots=tuple(snapshots.items()))
        self._forget_swapped(ask.sequence)
        self.tables[ask.sequence] = tables
        self.expect(ask.sequence, ask.keys[cached // KEY_TOKENS :])
        grant.admissions.append(admission)
        return True

    def _fetched_tokens(self, ask: Ask, in_blocks: int) -> int:
        """Fetched KV is no use if the prefix before it, or the snapshot at its end, has been evicted meanwhile."""
        if ask.received is None or ask.received.start > in_blocks:
            return 0
        if self.has_state and not ask.received.has_state and self.slots.find(ask.keys, ask.received.end) is None:
            return 0
        return ask.received.end

    def _restore_state(self, ask: Ask, computed: int, grant: Grant) -> tuple[int, bool]:
        """A slot that will hold the state of the sequence's `computed` tokens, and whether it is to import that."""
        slots, swapped = self.slots, self.swapped.get(ask.sequence)
        if (snapshot := slots.find(ask.keys, computed)) is not None:
            slot = slots.lease_beside(snapshot, grant)
            if slot != snapshot:
                self._order(Copy("copy", snapshot, slot, group=STATE), grant, slots.device, slots.device)
            return slot, False
        (slot,) = slots.lease(1, grant)
        if swapped and swapped.slot is not None:
            self._order(Copy("swap_in", swapped.slot, slot, group=STATE), grant, slots.swap, slots.device)
        return slot, computed > 0 and not swapped

    def _shared_tokens(self, ask: Ask, in_blocks: int, behind: Iterable[Ask]) -> int:
        """The most leading tokens that it has in common with another sequence: an old, a running or a waiting one."""
        count = in_blocks // KEY_TOKENS
        for keys in self._coming.values():
            while count < len(ask.keys) and ask.keys[count] in keys:
                count += 1
        alike = (other for other in behind if other.keys[count : count + 1] == ask.keys[count : count + 1])
        return max([count * KEY_TOKENS, *(common_tokens(ask.keys, other.keys) for other in alike)])

    def _find(self, ask: Ask, computed: int) -> tuple[list[tuple[int, int]], dict[tuple[int, int], int]]:
        """The groups and places of a new sequence's blocks, and those that the prefix cache has."""
        layout = self.layout
        places = [(group, place) for group in range(len(layout.groups)) for place in self._places(group, computed, ask)]
        names = ask.keys[layout.units_per_block - 1 : computed // KEY_TOKENS : layout.units_per_block]
        looked_up = (
            ((group, place), self.device.index.get((group, names[place])))
            for group, place in places
            if place < len(names)
        )
        return places, {where: block for where, block in looked_up if block is not None}

    def _apply(self, change: Change, grant: Grant) -> None:
        match change:
            case Drew(sequence, group, place, block):
                self.leased.remove(block)
                table = self.tables[sequence][group]
                for shared in table[place : place + 1]:
                    self.device.release(shared)
                table[place : place + 1] = [block]
            case Filled(sequence, first, keys, whole_from):
                self._coming.get(sequence, set()).difference_update(keys)
                per_block = self.layout.units_per_block
                for place, start in enumerate(range(0, len(keys), per_block), first):
                    for group, table in enumerate(self.tables[sequence]):
                        if table[place] != HOLE and place >= whole_from[group]:
                            self.device.publish(table[place], group, keys[start : start + per_block])
            case Snapshotted(sequence, slot, key):
                self.slots.publish(sequence, slot, key)
            case Fetched(sequence, _):
                self.promised.pop(sequence, None)
                self.slots.coming.pop(sequence, None)
                self._coming.pop(sequence, None)
            case Advanced(sequence, computed):
                for group, table in enumerate(self.tables[sequence]):
                    place = self.layout.first_live(group, computed) - 1
                    while place >= 0 and table[place] != HOLE:
                        self.device.release(table[place])
                        table[place], place = HOLE, place - 1
            case Forked(sequence, child):
                self.tables[child] = [list(table) for table in self.tables[sequence]]
                for block in _blocks(self.tables[child]):
                    self.device.retain(block)
            case Preempted(sequence, computed, slot):
                self.slots.keep(sequence, slot)
                self._swap_out(sequence, computed, grant)
                self.release(sequence)
            case HandedOff(sequence, slot):
                self.slots.keep(sequence, slot)
                self._coming.pop(sequence, None)
                self.handed_off.add(sequence)
            case Released(sequence):
                self._forget_swapped(sequence)
                self.release(sequence)

    def release(self, sequence: int) -> None:
        self._coming.pop(sequence, None)
        self.promised.pop(sequence, None)
        self.handed_off.discard(sequence)
        self.slots.release(sequence)
        # The end first: a prefix is useless once its beginning is evicted.
        for block in reversed(_blocks(self.tables.pop(sequence, []))):
            self.device.release(block)

    def _forget_swapped(self, sequence: int) -> None:
        if swapped := self.swapped.pop(sequence, None):
            for block in _blocks(swapped.tables):
                self.swap.release(block)
            if swapped.slot is not None:
                self.slots.swap.release(swapped.slot)

    def _swap_out(self, sequence: int, computed: int, grant: Grant) -> None:
        slots, written = self.slots, [table[: self.layout.blocks_for(computed)] for table in self.tables[sequence]]
        if not 0 < len(_blocks(written)) <= self.swap.available or (self.has_state and not slots.swap.available):
            return
        tables = [[HOLE if block == HOLE else self.swap.allocate() for block in table] for table in written]
        for group, (sources, targets) in enumerate(zip(written, tables, strict=True)):
            for source, target in zip(sources, targets, strict=True):
                if source != HOLE:
                    self._order(Copy("swap_out", source, target, group=group), grant, self.device, self.swap)
        place = slots.swap.allocate() if self.has_state else None
        if place is not None:
            self._order(Copy("swap_out", slots.kept[sequence], place, group=STATE), grant, slots.device, slots.swap)
        self.swapped[sequence] = Swapped(computed, tables, place)

    def _order(self, copy: Copy, grant: Grant, source: BlockPool, target: BlockPool) -> None:
        grant.copies.append(copy)
        pinned = self.pins.setdefault(grant.number, [])
        pinned += [(source, source.retain(copy.source)), (target, target.retain(copy.target))]

    def _places(self, group: int, computed: int, ask: Ask) -> range:
        """What a table starts with: the whole sequence, or a window and a chunk. The lease supplies the rest."""
        layout, spec = self.layout, self.layout.groups[group]
        reach = spec.oldest_seen(computed) + spec.most_held(ask.tokens, layout.chunk)
        return range(layout.first_live(group, computed), layout.blocks_for(min(ask.tokens, reach)))


def _blocks(tables: Tables) -> list[int]:
    """Position by position, across the groups."""
    longest = max(map(len, tables), default=0)
    return [table[place] for place in range(longest) for table in tables if place < len(table) and table[place] != HOLE]
