"""What a replica and the cache manager say to each other: one `Report`, then one `Grant`, in turn."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvferry.engine.cache.changes import Change
from kvferry.engine.cache.keys import KEY_TOKENS
from kvferry.engine.cache.layout import CacheLayout

Tables = list[list[int]]  # [layer group][index] -> block


class Wanted(NamedTuple):
    """One unit of KV. In a replica it is the `offset`th of `block`; in a tier its key finds it.

    With the group `STATE` it is recurrent state, and `block` is its slot.
    """

    group: int
    key: bytes
    block: int = 0
    offset: int = 0
    tokens: int = KEY_TOKENS  # that are valid


class Handoff(NamedTuple):
    """Where a moved sequence's KV waits."""

    replica: str
    epoch: int
    report: int  # the number of the one that tells the manager
    sequence: int  # as that replica knew it
    tokens: int


class Read(NamedTuple):
    """Units to get from one replica or tier."""

    address: str
    epoch: int | None  # of the source replica, in which the blocks are pinned; None for a tier
    units: list[Wanted]


class Fetch(NamedTuple):
    """An order to get a waiting sequence's tokens `start` to `end` from elsewhere, and then ask again."""

    sequence: int
    start: int
    end: int
    reads: list[Read]  # the blocks that it lacks, then the recurrent state at `end` if it lacks that


class ReceivedKV(NamedTuple):
    """KV that has reached a replica's host memory. The manager hears only of its extent."""

    start: int
    end: int
    blocks: dict[tuple[int, int], Any]  # by layer group and place in the table
    state: Any = None  # the recurrent state at `end`


class Extent(NamedTuple):
    """What a sequence has fetched."""

    start: int
    end: int
    has_state: bool


class Ask(NamedTuple):
    """A waiting sequence."""

    sequence: int
    tokens: int
    keys: list[bytes]  # one for each 16 of the leading tokens that it may take from a cache
    purpose: Literal["new", "resume", "warm"] = "new"
    may_fetch: bool = False
    received: Extent | None = None
    handoff: Handoff | None = None
    prompt: int = 0  # how many of its tokens are the prompt


class Admission(NamedTuple):
    sequence: int
    computed: int  # tokens that are there once the grant's copies are done
    cached: int  # of those, the ones from the replica's prefix cache
    tables: Tables
    imports: list[tuple[int, int]]  # the groups and places to fill from what it has fetched
    # Of a model with recurrent state. The grant leases these slots.
    slot: int = -1
    imports_state: bool = False
    snapshots: tuple[tuple[int, int], ...] = ()  # to take: a position and a slot


class Copy(NamedTuple):
    """Copies are carried out in order, before the next batch."""

    kind: Literal["copy", "swap_out", "swap_in", "import"]
    source: int
    target: int
    data: Any = None  # what to import
    group: int = 0  # with `STATE`, the source and the target are slots


class Home(NamedTuple):
    """Where a replica's blocks can be had."""

    address: str = ""
    node: str = ""
    unit_bytes: int = 0
    state_bytes: int = 0
    identity: bytes = b""  # of its model


class Snapshot(NamedTuple):
    """All that a replica holds. It opens each of the replica's epochs, so a new manager needs nothing else."""

    layout: CacheLayout
    home: Home
    tables: dict[int, Tables]
    spare: list[int]
    slots: list[int]  # spare or in use


@dataclass(frozen=True)
class Report:
    replica: str
    epoch: int
    manager_epoch: int | None  # None until the manager has answered the snapshot
    number: int
    snapshot: Snapshot | None
    changes: list[Change]
    copied_through: int  # the last grant whose copies are done
    returned: list[int]  # leased blocks that it has no use for
    wanted: int  # more blocks for the lease
    asks: list[Ask]  # in order of priority
    seconds_per_token: float = 0.0  # of prefill, as measured
    leaving: bool = False  # it is about to stop, so its cached blocks should go to the tiers
    returned_slots: list[int] = field(default_factory=list)
    wanted_slots: int = 0


@dataclass
class Grant:
    epoch: int
    manager_epoch: int
    number: int  # of the report that it answers
    leased: list[int] = field(default_factory=list)
    leased_slots: list[int] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    fetches: list[Fetch] = field(default_factory=list)
    spills: list[Wanted] = field(default_factory=list)  # evicted: export them for the tiers before any other write
    exhausted: bool = False  # the lease fell short, and only a preemption or a release can free a block
    deferred: bool = False  # an ask waits for KV that is being computed or fetched
