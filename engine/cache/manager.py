"""The owner of every replica's block tables. The actor wraps it; `LLM` calls it directly."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvferry.engine.cache.keys import KEY_TOKENS
from kvferry.engine.cache.messages import Ask, Fetch, Fetched, Grant, Released, Report, Wanted
from kvferry.engine.cache.pool import Name
from kvferry.engine.cache.prefixes import HotPrefixes, longest_prefix
from kvferry.engine.cache.tables import ReplicaTables

Transfers = Literal["auto", "always", "never"]

FETCH_SECONDS = 0.02  # two more round trips, and the source's step in hand
FIRST_BANDWIDTH = 200e6  # bytes a second, until a replica has measured its own
MOST_FETCHES = 4  # of one replica at once: each holds its KV in host memory
PARTING_BYTES = 256 << 20  # of its newest cached blocks, that a leaving replica gives to the tiers


class Loan(NamedTuple):
    """Blocks that are pinned while another replica fetches them."""

    source: ReplicaTables | None  # a tier needs no pins: a unit that has gone is only a miss
    blocks: list[int]


@dataclass
class Member:
    epoch: int
    tables: ReplicaTables
    answered: int = 0  # the number of its last report
    bandwidth: float = FIRST_BANDWIDTH
    loans: dict[int, Loan] = field(default_factory=dict)  # by its fetching sequence


class Tier(NamedTuple):
    """What one node keeps in host memory and on disk."""

    address: str
    names: set[Name]


class CacheManager:
    def __init__(self, epoch: int = 0, transfers: Transfers = "auto") -> None:
        self.epoch, self.transfers = epoch, transfers
        self.members: dict[str, Member] = {}
        self.tiers: dict[str, Tier] = {}  # by node
        self.hot = HotPrefixes()

    def handle(self, report: Report) -> Grant | None:
        """None drops the report as stale. A replica that gets None begins a new epoch with a snapshot."""
        if (member := self._sender(report)) is None:
            return None
        member.answered, tables = report.number, member.tables
        grant = Grant(report.epoch, self.epoch, report.number)
        for change in report.changes:
            if isinstance(change, Fetched | Released):
                _end_loan(member.loans.pop(change.sequence, None))
            if isinstance(change, Fetched) and change.bytes_per_second:
                member.bandwidth += (change.bytes_per_second - member.bandwidth) / 4
        tables.update(report, grant)
        for ask in report.asks:
            if not self._answer(member, ask, report.seconds_per_token, grant):
                break  # none may overtake it, or a long prompt could wait for ever
        if report.leaving:
            tables.device.evict_newest(PARTING_BYTES // (tables.home.unit_bytes * tables.layout.units_per_block))
        grant.spills = self._spills(tables)
        return grant

    def forget(self, replica: str) -> None:
        if member := self.members.pop(replica, None):
            for loan in member.loans.values():
                _end_loan(loan)

    def locate(self, keys: list[bytes]) -> dict[str, int]:
        """How many tokens of a prefix each replica has cached."""
        return {name: tokens for name, member in self.members.items() if (tokens := member.tables.cached_tokens(keys))}

    def _sender(self, report: Report) -> Member | None:
        member = self.members.get(report.replica)
        if report.snapshot is None:
            expected = member and (self.epoch, member.epoch, member.answered + 1)
            return member if (report.manager_epoch, report.epoch, report.number) == expected else None
        if member and report.epoch <= member.epoch:
            return None
        self.forget(report.replica)
        return self.members.setdefault(report.replica, Member(report.epoch, ReplicaTables(report.snapshot)))

    def _answer(self, member: Member, ask: Ask, seconds_per_token: float, grant: Grant) -> bool:
        """Admit the sequence, or have it wait for its prefix. False if there is no room for it."""
        tables = member.tables
        cached = tables.cached_tokens(ask.keys)
        if tables.is_being_computed(ask, cached):
            grant.deferred = True
        elif (found := self._worth_fetching(member, ask, cached, seconds_per_token)) and tables.has_room(ask, cached):
            if len(member.loans) < MOST_FETCHES:
                grant.fetches.append(self._order_fetch(member, ask, cached, *found))
            grant.deferred = True
        elif not tables.admit(ask, cached, grant):
            return False
        elif ask.purpose == "new" and (saved := ask.keys[: grant.admissions[-1].computed // KEY_TOKENS]):
            self.hot.record(saved)
        return True

    def _worth_fetching(
        self, member: Member, ask: Ask, cached: int, seconds_per_token: float
    ) -> tuple[int, Member | Tier] | None:
        """The longest prefix elsewhere and who has it, if copying it is quicker than computing it."""
        tables, layout = member.tables, member.tables.layout
        if not ask.may_fetch or ask.parcel or ask.sequence in tables.swapped or self.transfers == "never":
            return None
        # The first of the longest wins: this node's tier takes no time from any replica's steps.
        tiers = sorted(self.tiers.items(), key=lambda tier: tier[0] != tables.home.node)
        sources: list[tuple[int, Member | Tier]] = [
            (longest_prefix(layout, ask.keys, tier.names, KEY_TOKENS, cached), tier) for _, tier in tiers
        ]
        sources += [
            (longest_prefix(layout, ask.keys, other.tables.device.index, other.tables.layout.block_size, cached), other)
            for other in self.members.values()
            if other is not member
        ]
        end, source = max(sources, key=lambda found: found[0], default=(0, member))
        if end <= cached:
            return None
        units = len(layout.all_units(cached, end))
        quicker = FETCH_SECONDS + units * tables.home.unit_bytes / member.bandwidth < (end - cached) * seconds_per_token
        return (end, source) if quicker or self.transfers == "always" or ask.purpose == "warm" else None

    def _order_fetch(self, member: Member, ask: Ask, start: int, end: int, source: Member | Tier) -> Fetch:
        layout = member.tables.layout
        member.tables.expect(ask.sequence, ask.keys[start // KEY_TOKENS :])
        units = layout.all_units(start, end)
        if isinstance(source, Tier):
            member.loans[ask.sequence] = Loan(None, [])
            return Fetch(
                ask.sequence, source.address, None, start, end, [Wanted(g, ask.keys[unit]) for g, unit in units]
            )
        wanted = [source.tables.locate(group, ask.keys, unit) for group, unit in units]
        source.tables.lent += 1
        member.loans[ask.sequence] = Loan(source.tables, [source.tables.device.retain(each.block) for each in wanted])
        return Fetch(ask.sequence, source.tables.home.address, source.epoch, start, end, wanted)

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


def _end_loan(loan: Loan | None) -> None:
    if loan and loan.source:
        loan.source.lent -= 1
        for block in reversed(loan.blocks):
            loan.source.device.release(block)
