"""The owner of every replica's block tables. The actor wraps it; `LLM` calls it directly."""

import sys
from itertools import islice
from typing import Literal

from kvferry.engine.cache.changes import Fetched, Released
from kvferry.engine.cache.keys import KEY_TOKENS, STATE
from kvferry.engine.cache.messages import Ask, Grant, Report, Wanted
from kvferry.engine.cache.prefixes import HotPrefixes, longest_prefix
from kvferry.engine.cache.tables import ReplicaTables
from kvferry.engine.cache.transfers import (
    Holder,
    ReplicaRecord,
    Source,
    Tier,
    blocks_of,
    end_transfer,
    nearest_snapshot,
    order_fetch,
)

Transfers = Literal["auto", "always", "never"]

FETCH_SECONDS = 0.02  # two more round trips, and the source's step in hand
MOST_FETCHES = 4  # of one replica at once: each holds its KV in host memory
PARTING_BYTES = 256 << 20  # of its hottest cached blocks, and again of snapshots, that a leaving replica spills


class CacheManager:
    def __init__(self, epoch: int = 0, transfers: Transfers = "auto") -> None:
        self.epoch, self.transfers = epoch, transfers
        self.replicas: dict[str, ReplicaRecord] = {}
        self.tiers: dict[str, Tier] = {}  # by node
        self.hot = HotPrefixes()

    def handle(self, report: Report) -> Grant | None:
        """None drops the report as stale. A replica that gets None begins a new epoch with a snapshot."""
        if (record := self._sender(report)) is None:
            return None
        record.answered, tables = report.number, record.tables
        grant = Grant(report.epoch, self.epoch, report.number)
        for change in report.changes:
            if isinstance(change, Fetched | Released):
                end_transfer(record.transfers.pop(change.sequence, []))
            if isinstance(change, Fetched) and change.bytes_per_second:
                record.bandwidth += (change.bytes_per_second - record.bandwidth) / 4
        tables.update(report, grant)
        for number in range(len(report.asks)):
            if not self._answer(record, report, number, grant):
                break  # none may overtake it, or a long prompt could wait for ever
        tables.slots.lease(report.wanted_slots, grant)  # after the admissions, since no sequence needs them to go on
        if report.leaving and not record.has_parted:
            record.has_parted = True
            self._evict_hottest(tables)
        grant.spills = self._spills(tables)
        return grant

    def forget(self, replica: str) -> None:
        if record := self.replicas.pop(replica, None):
            for transfer in record.transfers.values():
                end_transfer(transfer)

    def locate(self, keys: list[bytes]) -> dict[str, int]:
        """How many tokens of a prefix each replica has cached. A snapshot may lie in a tier."""
        tiers = [tier.names for tier in self.tiers.values()]
        cached = {name: record.tables.cached_tokens(keys, *tiers) for name, record in self.replicas.items()}
        return {name: tokens for name, tokens in cached.items() if tokens}

    def _sender(self, report: Report) -> ReplicaRecord | None:
        record = self.replicas.get(report.replica)
        if report.snapshot is None:
            expected = record and (self.epoch, record.epoch, record.answered + 1)
            return record if (report.manager_epoch, report.epoch, report.number) == expected else None
        if record and report.epoch <= record.epoch:
            return None
        self.forget(report.replica)
        return self.replicas.setdefault(report.replica, ReplicaRecord(report.epoch, ReplicaTables(report.snapshot)))

    def _answer(self, record: ReplicaRecord, report: Report, number: int, grant: Grant) -> bool:
        """Admit the report's `number`th ask, or have it wait for its KV. False if there is no room for it."""
        tables, ask = record.tables, report.asks[number]
        cached = tables.cached_tokens(ask.keys)
        holder, handoff = self._holder(record, ask, cached), ask.handoff
        if (holder and handoff and holder.answered < handoff.report) or tables.is_being_computed(ask, cached):
            grant.deferred = True
            return True
        in_blocks = tables.tokens_in_blocks(ask.keys) if tables.has_state else cached
        if holder and handoff and handoff.sequence in holder.tables.handed_off:
            start = min(in_blocks, handoff.tokens - handoff.tokens % tables.layout.block_size)
            state = holder if tables.has_state else None
            found: Source | None = Source(start, handoff.tokens, holder, state, handoff.sequence)
        else:
            found = self._worth_fetching(record, ask, cached, in_blocks, report.seconds_per_token)
        if found and tables.has_room(ask, cached):
            if len(record.transfers) < MOST_FETCHES:
                tables.promised[ask.sequence] = tables.blocks_needed(ask, cached)
                grant.fetches.append(order_fetch(record, ask, found))
            grant.deferred = True
        elif not tables.admit(ask, cached, grant, islice(report.asks, number + 1, None)):
            return False
        elif ask.purpose == "new" and (saved := ask.keys[: grant.admissions[-1].computed // KEY_TOKENS]):
            self.hot.record(saved)
        return True

    def _holder(self, record: ReplicaRecord, ask: Ask, cached: int) -> ReplicaRecord | None:
        """The replica that handed the sequence off, if that is of any use. A new epoch has voided its handoffs."""
        handoff = ask.handoff
        holder = self.replicas.get(handoff.replica) if handoff and handoff.tokens > cached else None
        if holder is None or handoff is None or holder.epoch != handoff.epoch:
            return None
        return holder if holder.tables.home.identity == record.tables.home.identity else None

    def _worth_fetching(
        self, record: ReplicaRecord, ask: Ask, cached: int, in_blocks: int, seconds_per_token: float
    ) -> Source | None:
        """The longest prefix elsewhere and who has it, if copying it is quicker than computing it."""
        tables, layout = record.tables, record.tables.layout
        if not ask.may_fetch or ask.received or ask.sequence in tables.swapped or self.transfers == "never":
            return None
        # The first of the longest wins: this node's tier takes no time from any replica's steps.
        holders: list[Holder] = [self.tiers[node] for node in sorted(self.tiers, key=lambda n: n != tables.home.node)]
        holders += [other for other in self.replicas.values() if other is not record]
        reaches = [(longest_prefix(layout, ask.keys, *blocks_of(each), in_blocks), each) for each in holders]
        end, blocks = max(reaches, key=lambda found: found[0], default=(0, record))
        state: Holder | None = None
        if tables.has_state:
            end, state = nearest_snapshot(record, holders, ask.keys, cached, in_blocks, end)
        if end <= cached:
            return None
        start = min(in_blocks, end)
        size = len(layout.all_units(start, end)) * tables.home.unit_bytes + (tables.home.state_bytes if state else 0)
        quicker = FETCH_SECONDS + size / record.bandwidth < (end - cached) * seconds_per_token
        wanted = quicker or self.transfers == "always" or ask.purpose == "warm"
        return Source(start, end, blocks, state) if wanted else None

    def _evict_hottest(self, tables: ReplicaTables) -> None:
        """The prefixes whose hits have saved the most work, and then the newest blocks."""
        layout, home, groups = tables.layout, tables.home, range(len(tables.layout.groups))
        # The coldest and each one's end first, which makes the beginning of the hottest the newest block.
        keys = [key for prefix in self.hot.hottest(sys.maxsize) for key in prefix][::-1]
        for pool, own_groups, count in (
            (tables.device, groups, PARTING_BYTES // (home.unit_bytes * layout.units_per_block)),
            (tables.slots.device, [STATE], max(1, PARTING_BYTES // max(1, home.state_bytes))),
        ):
            for name in ((group, key) for key in keys for group in own_groups):
                if name in pool.index:
                    pool.release(pool.retain(pool.index[name]))
            pool.evict_newest(count)
            pool.evicted.reverse()  # a tier that is too small keeps what came last

    def _spills(self, tables: ReplicaTables) -> list[Wanted]:
        """The evicted blocks and snapshots that the replica's node has a tier for, and doesn't have yet."""
        evicted = tables.device.evicted + tables.slots.device.evicted
        tables.device.evicted, tables.slots.device.evicted = [], []
        if (tier := self.tiers.get(tables.home.node)) is None:
            return []
        return [
            Wanted(group, key, block, offset)
            for block, (group, keys) in evicted
            for offset, key in enumerate(keys)
            if (group, key) not in tier.names
        ]
