"""The owner of every replica's block tables. The actor wraps it; `LLM` calls it directly."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvferry.engine.cache.changes import Fetched, Released
from kvferry.engine.cache.keys import KEY_TOKENS
from kvferry.engine.cache.messages import Ask, Fetch, Grant, Report, Wanted
from kvferry.engine.cache.pool import Name
from kvferry.engine.cache.prefixes import HotPrefixes, longest_prefix
from kvferry.engine.cache.tables import ReplicaTables

Transfers = Literal["auto", "always", "never"]

FETCH_SECONDS = 0.02  # two more round trips, and the source's step in hand
FIRST_BANDWIDTH = 200e6  # bytes a second, until a replica has measured its own
MOST_FETCHES = 4  # of one replica at once: each holds its KV in host memory
PARTING_BYTES = 256 << 20  # of its newest cached blocks, that a leaving replica gives to the tiers


class Transfer(NamedTuple):
    """Blocks that are pinned while another replica fetches them."""

    source: ReplicaTables | None  # a tier needs no pins: a unit that has gone is only a miss
    blocks: list[int]


@dataclass
class ReplicaRecord:
    epoch: int
    tables: ReplicaTables
    answered: int = 0  # the number of its last report
    bandwidth: float = FIRST_BANDWIDTH
    transfers: dict[int, Transfer] = field(default_factory=dict)  # by its fetching sequence


class Tier(NamedTuple):
    """What one node keeps in host memory and on disk."""

    address: str
    names: set[Name]


class Source(NamedTuple):
    """Where a sequence's first `end` tokens can be fetched."""

    end: int
    holder: ReplicaRecord | Tier
    handed_off: int | None = None  # the holder's sequence that has them, or else its prefix cache does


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
                _end_transfer(record.transfers.pop(change.sequence, None))
            if isinstance(change, Fetched) and change.bytes_per_second:
                record.bandwidth += (change.bytes_per_second - record.bandwidth) / 4
        tables.update(report, grant)
        for ask in report.asks:
            if not self._answer(record, ask, report.seconds_per_token, grant):
                break  # none may overtake it, or a long prompt could wait for ever
        if report.leaving:
            tables.device.evict_newest(PARTING_BYTES // (tables.home.unit_bytes * tables.layout.units_per_block))
        grant.spills = self._spills(tables)
        return grant

    def forget(self, replica: str) -> None:
        if record := self.replicas.pop(replica, None):
            for transfer in record.transfers.values():
                _end_transfer(transfer)

    def locate(self, keys: list[bytes]) -> dict[str, int]:
        """How many tokens of a prefix each replica has cached."""
        return {name: tokens for name, record in self.replicas.items() if (tokens := record.tables.cached_tokens(keys))}

    def _sender(self, report: Report) -> ReplicaRecord | None:
        record = self.replicas.get(report.replica)
        if report.snapshot is None:
            expected = record and (self.epoch, record.epoch, record.answered + 1)
            return record if (report.manager_epoch, report.epoch, report.number) == expected else None
        if record and report.epoch <= record.epoch:
            return None
        self.forget(report.replica)
        return self.replicas.setdefault(report.replica, ReplicaRecord(report.epoch, ReplicaTables(report.snapshot)))

    def _answer(self, record: ReplicaRecord, ask: Ask, seconds_per_token: float, grant: Grant) -> bool:
        """Admit the sequence, or have it wait for its KV. False if there is no room for it."""
        tables = record.tables
        cached = tables.cached_tokens(ask.keys)
        holder, handoff = self._holder(ask, cached), ask.handoff
        if (holder and handoff and holder.answered < handoff.report) or tables.is_being_computed(ask, cached):
            grant.deferred = True
            return True
        if holder and handoff and handoff.sequence in holder.tables.handed_off:
            found: Source | None = Source(handoff.tokens, holder, handoff.sequence)
        else:
            found = self._worth_fetching(record, ask, cached, seconds_per_token)
        if found and tables.has_room(ask, cached):
            if len(record.transfers) < MOST_FETCHES:
                grant.fetches.append(self._order_fetch(record, ask, cached, found))
            grant.deferred = True
        elif not tables.admit(ask, cached, grant):
            return False
        elif ask.purpose == "new" and (saved := ask.keys[: grant.admissions[-1].computed // KEY_TOKENS]):
            self.hot.record(saved)
        return True

    def _holder(self, ask: Ask, cached: int) -> ReplicaRecord | None:
        """The replica that handed the sequence off, if that is of any use. A new epoch has voided its handoffs."""
        handoff = ask.handoff
        holder = self.replicas.get(handoff.replica) if handoff and handoff.tokens > cached else None
        return holder if holder and handoff and holder.epoch == handoff.epoch else None

    def _worth_fetching(self, record: ReplicaRecord, ask: Ask, cached: int, seconds_per_token: float) -> Source | None:
        """The longest prefix elsewhere and who has it, if copying it is quicker than computing it."""
        tables, layout = record.tables, record.tables.layout
        if not ask.may_fetch or ask.received or ask.sequence in tables.swapped or self.transfers == "never":
            return None
        # The first of the longest wins: this node's tier takes no time from any replica's steps.
        tiers = sorted(self.tiers.items(), key=lambda tier: tier[0] != tables.home.node)
        sources: list[tuple[int, ReplicaRecord | Tier]] = [
            (longest_prefix(layout, ask.keys, tier.names, KEY_TOKENS, cached), tier) for _, tier in tiers
        ]
        sources += [
            (longest_prefix(layout, ask.keys, other.tables.device.index, other.tables.layout.block_size, cached), other)
            for other in self.replicas.values()
            if other is not record
        ]
        end, source = max(sources, key=lambda found: found[0], default=(0, record))
        if end <= cached:
            return None
        units = len(layout.all_units(cached, end))
        quicker = FETCH_SECONDS + units * tables.home.unit_bytes / record.bandwidth < (end - cached) * seconds_per_token
        return Source(end, source) if quicker or self.transfers == "always" or ask.purpose == "warm" else None

    def _order_fetch(self, record: ReplicaRecord, ask: Ask, start: int, source: Source) -> Fetch:
        end, holder, handed_off = source
        record.tables.expect(ask.sequence, ask.keys[start // KEY_TOKENS :])
        units = record.tables.layout.all_units(start, end)
        if isinstance(holder, Tier):
            record.transfers[ask.sequence] = Transfer(None, [])
            wanted = [Wanted(group, ask.keys[unit]) for group, unit in units]
            return Fetch(ask.sequence, holder.address, None, start, end, wanted)
        tables = holder.tables
        if handed_off is None:
            wanted = [tables.locate(group, ask.keys, unit) for group, unit in units]
        else:
            wanted = [tables.locate_handed_off(handed_off, end, group, unit) for group, unit in units]
        tables.exporting += 1
        record.transfers[ask.sequence] = Transfer(tables, [tables.device.retain(each.block) for each in wanted])
        if handed_off is not None:  # from here on, only the transfer's pins keep its blocks
            tables.release(handed_off)
        return Fetch(ask.sequence, tables.home.address, holder.epoch, start, end, wanted)

    def _spills(self, tables: ReplicaTables) -> list[Wanted]:
        """The evicted blocks that the replica's node has a tier for, and doesn't have yet."""
        evicted, tables.device.evicted = tables.device.evicted, []
        if (tier := self.tiers.get(tables.home.node)) is None:
            return []
        return [
            Wanted(group, key, block, offset)
            for block, (group, keys) in evicted
            for offset, key in enumerate(keys)
            if (group, key) not in tier.names
        ]


def _end_transfer(transfer: Transfer | None) -> None:
    if transfer and transfer.source:
        transfer.source.exporting -= 1
        for block in reversed(transfer.blocks):
            transfer.source.device.release(block)
