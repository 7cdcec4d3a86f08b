"""The cache manager's authority over one replica: its block tables, sharing, eviction and swap."""

from collections import Counter
from typing import NamedTuple

from kvferry.engine.cache.changes import Advanced, Change, Drew, Fetched, Filled, Forked, HandedOff, Preempted, Released
from kvferry.engine.cache.keys import KEY_TOKENS, NO_KEY
from kvferry.engine.cache.layout import HOLE
from kvferry.engine.cache.messages import Admission, Ask, Copy, Grant, Report, Snapshot, Tables, Wanted
from kvferry.engine.cache.pool import BlockPool
from kvferry.engine.cache.prefixes import longest_prefix

WORTH_WAITING_FOR = 64  # tokens of a prefix that another sequence is already computing


class BlockCounts(NamedTuple):
    total: int
    free: int
    cached: int  # kept only for their prefix
    held: int  # by live sequences


class Swapped(NamedTuple):
    computed: int
    tables: Tables  # of swap blocks


class ReplicaTables:
    def __init__(self, snapshot: Snapshot) -> None:
        self.layout, self.home = snapshot.layout, snapshot.home
        self.device, self.swap = BlockPool(self.layout.num_blocks), BlockPool(self.layout.num_swap_blocks)
        self.tables = {sequence: [list(table) for table in tables] for sequence, tables in snapshot.tables.items()}
        self.leased = set(snapshot.spare)
        self.swapped: dict[int, Swapped] = {}
        self.pins: dict[int, list[tuple[BlockPool, int]]] = {}  # by the grant whose copies use them
        self.exporting = 0  # fetches by other replicas that pin blocks here
        self.handed_off: set[int] = set()  # sequences whose tables are kept for another replica to fetch
        self._coming: dict[int, set[bytes]] = {}  # keys that each sequence has yet to fill
        held = (block for tables in self.tables.values() for block in _blocks(tables))
        self.device.restore(dict(Counter([*held, *self.leased])))

    def counts(self) -> BlockCounts:
        held = len({block for tables in self.tables.values() for block in _blocks(tables)})
        return BlockCounts(self.device.size, self.device.size - self.device.cached - held, self.device.cached, held)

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
        grant.leased = [self.device.allocate() for _ in range(min(report.wanted, self.device.available))]
        self.leased.update(grant.leased)
        grant.exhausted = len(grant.leased) < report.wanted and not (self.pins or self.exporting or self.handed_off)

    def cached_tokens(self, keys: list[bytes]) -> int:
        return longest_prefix(self.layout, keys, self.device.index, self.layout.block_size)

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
        return any(ask.keys[ahead] in keys for keys in self._coming.values())

    def expect(self, sequence: int, keys: list[bytes]) -> None:
        """Let other sequences wait for these keys, which this one is about to compute or fetch."""
        whole = len(keys) - len(keys) % self.layout.units_per_block
        self._coming[sequence] = set(keys[:whole])

    def has_room(self, ask: Ask, cached: int) -> bool:
        places, found = self._find(ask, cached)
        return len(places) - sum(block in self.device.references for block in found.values()) <= self.device.available

    def admit(self, ask: Ask, cached: int, grant: Grant) -> bool:
        """Give the sequence its tables: from the prefix cache, swap or what it has fetched. False without room."""
        layout, swapped = self.layout, self.swapped.get(ask.sequence)
        # Fetched KV is no use if the prefix before it has been evicted meanwhile.
        brought = swapped.computed if swapped else ask.received[1] if ask.received and ask.received[0] <= cached else 0
        computed = max(cached, brought)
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
                    self._order(Copy("swap_in", swapped.tables[group][place], block), grant, self.swap, self.device)
                elif place < layout.blocks_for(computed):
                    imports.append((group, place))
            tables[group].append(block)
        self._forget_swapped(ask.sequence)
        self.tables[ask.sequence] = tables
        self.expect(ask.sequence, ask.keys[cached // KEY_TOKENS :])
        grant.admissions.append(Admission(ask.sequence, computed, cached, [list(table) for table in tables], imports))
        return True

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
            case Fetched(sequence, _):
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
            case Preempted(sequence, computed):
                self._swap_out(sequence, computed, grant)
                self.release(sequence)
            case HandedOff(sequence):
                self._coming.pop(sequence, None)
                self.handed_off.add(sequence)
            case Released(sequence):
                self._forget_swapped(sequence)
                self.release(sequence)

    def release(self, sequence: int) -> None:
        self._coming.pop(sequence, None)
        self.handed_off.discard(sequence)
        # The end first: a prefix is useless once its beginning is evicted.
        for block in reversed(_blocks(self.tables.pop(sequence, []))):
            self.device.release(block)

    def _forget_swapped(self, sequence: int) -> None:
        if sequence in self.swapped:
            for block in _blocks(self.swapped.pop(sequence).tables):
                self.swap.release(block)

    def _swap_out(self, sequence: int, computed: int, grant: Grant) -> None:
        written = [table[: self.layout.blocks_for(computed)] for table in self.tables[sequence]]
        if not 0 < len(_blocks(written)) <= self.swap.available:
            return
        tables = [[HOLE if block == HOLE else self.swap.allocate() for block in table] for table in written]
        for source, target in zip(_blocks(written), _blocks(tables), strict=True):
            self._order(Copy("swap_out", source, target), grant, self.device, self.swap)
        self.swapped[sequence] = Swapped(computed, tables)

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
