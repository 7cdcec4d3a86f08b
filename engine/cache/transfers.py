"""Who can supply a prefix's blocks and snapshot, and the pins that keep them there while a replica fetches them."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from kvferry.engine.cache.keys import KEY_TOKENS, NO_KEY, STATE
from kvferry.engine.cache.messages import Ask, Fetch, Read, Wanted
from kvferry.engine.cache.pool import BlockPool, Name
from kvferry.engine.cache.prefixes import last_snapshot
from kvferry.engine.cache.slots import key_at
from kvferry.engine.cache.tables import ReplicaTables

FIRST_BANDWIDTH = 200e6  # bytes a second, until a replica has measured its own


class Pins(NamedTuple):
    """Blocks or slots that are kept while another replica fetches them. A tier needs none: a loss there is a miss."""

    source: ReplicaTables
    pool: BlockPool
    numbers: list[int]


@dataclass
class ReplicaRecord:
    epoch: int
    tables: ReplicaTables
    answered: int = 0  # the number of its last report
    bandwidth: float = FIRST_BANDWIDTH
    has_parted: bool = False  # it is about to stop, and has been told what to spill
    transfers: dict[int, list[Pins]] = field(default_factory=dict)  # by its fetching sequence


class Tier(NamedTuple):
    """What one node keeps in host memory and on disk."""

    address: str
    names: set[Name]


Holder = ReplicaRecord | Tier


class Source(NamedTuple):
    """Where the tokens `start` to `end` of a sequence can be fetched."""

    start: int
    end: int
    blocks: Holder
    state: Holder | None  # None if the model has none, or the replica has that snapshot itself
    handed_off: int | None = None  # the holder's sequence that has them, or else its prefix cache does


def order_fetch(record: ReplicaRecord, ask: Ask, source: Source) -> Fetch:
    """Pin what the sequence is to fetch, and let others wait for it."""
    tables, (start, end, blocks, state, handed_off) = record.tables, source
    tables.expect(ask.sequence, ask.keys[start // KEY_TOKENS :])
    if tables.has_state and handed_off is None:
        tables.slots.coming[ask.sequence] = {key_at(ask.keys, end)}
    pins = record.transfers[ask.sequence] = []
    reads = []
    if units := tables.layout.all_units(start, end):
        reads.append(_read(blocks, _locate_blocks(source, ask.keys, units), pins))
    if state:
        reads.append(_read(state, [_locate_state(source, ask.keys)], pins))
    if handed_off is not None and isinstance(blocks, ReplicaRecord):
        blocks.tables.release(handed_off)  # from here on, only the transfer's pins keep its blocks
    return Fetch(ask.sequence, start, end, reads)


def blocks_of(holder: Holder) -> tuple[Container[Name], int]:
    """Its index of blocks, and the tokens in each."""
    if isinstance(holder, Tier):
        return holder.names, KEY_TOKENS
    return holder.tables.device.index, holder.tables.layout.block_size


def _snapshots_of(holder: Holder) -> Container[Name]:
    return holder.names if isinstance(holder, Tier) else holder.tables.slots.device.index


def nearest_snapshot(
    record: ReplicaRecord, holders: list[Holder], keys: list[bytes], cached: int, in_blocks: int, reach: int
) -> tuple[int, Holder | None]:
    """The last snapshot anywhere that the replica's blocks, or another's up to `reach`, lead to. And who has it."""
    holders = [record, *holders]
    indexes = [_snapshots_of(holder) for holder in holders]
    end = last_snapshot(keys, indexes, max(in_blocks, reach), cached)
    while end < in_blocks and end % record.tables.layout.block_size:  # it can't use a part of one of its own blocks
        end = last_snapshot(keys, indexes, end - KEY_TOKENS, cached)
    if not end:
        return 0, None
    holder = next(holder for holder in holders if (STATE, key_at(keys, end)) in _snapshots_of(holder))
    return end, None if holder is record else holder


def _locate_blocks(source: Source, keys: list[bytes], units: list[tuple[int, int]]) -> list[Wanted]:
    if isinstance(source.blocks, Tier):
        return [Wanted(group, keys[unit]) for group, unit in units]
    tables = source.blocks.tables
    if source.handed_off is None:
        return [tables.locate(group, keys, unit) for group, unit in units]
    return [tables.locate_handed_off(source.handed_off, source.end, group, unit) for group, unit in units]


def _locate_state(source: Source, keys: list[bytes]) -> Wanted:
    if not isinstance(source.state, ReplicaRecord):
        return Wanted(STATE, key_at(keys, source.end))
    slots = source.state.tables.slots
    if source.handed_off is not None:
        return Wanted(STATE, NO_KEY, slots.kept[source.handed_off])
    key = key_at(keys, source.end)
    return Wanted(STATE, key, slots.device.index[STATE, key])


def _read(holder: Holder, wanted: list[Wanted], pins: list[Pins]) -> Read:
    """Order these units from their holder, and add to `pins` what keeps them there meanwhile."""
    if isinstance(holder, Tier):
        return Read(holder.address, None, wanted)
    tables = holder.tables
    pool = tables.slots.device if wanted[0].group == STATE else tables.device
    tables.exporting += 1
    pins.append(Pins(tables, pool, [pool.retain(each.block) for each in wanted]))
    return Read(tables.home.address, holder.epoch, wanted)


def end_transfer(pins: list[Pins]) -> None:
    for source, pool, numbers in pins:
        source.exporting -= 1
        for number in reversed(numbers):
            pool.release(number)
