"""What a replica has done to its tables since its last report."""

from typing import NamedTuple


class Drew(NamedTuple):
    """A leased block joined a table: at its end, or in place of a shared block that it is a copy of."""

    sequence: int
    group: int
    place: int
    block: int


class Filled(NamedTuple):
    """Blocks from `first` on are full of committed tokens."""

    sequence: int
    first: int
    keys: list[bytes]  # one for each 16 tokens
    whole_from: tuple[int, ...]  # each table's first block that may be shared


class Advanced(NamedTuple):
    """The sequence has computed this many tokens, and has let go of the blocks behind its windows."""

    sequence: int
    computed: int


class Forked(NamedTuple):
    """The child shares all the parent's blocks."""

    sequence: int
    child: int


class Preempted(NamedTuple):
    """The sequence has stopped. The manager swaps it out if there is room."""

    sequence: int
    computed: int
    slot: int = -1  # of its recurrent state, which leaves the lease


class HandedOff(NamedTuple):
    """The sequence goes on at another replica. Its blocks stay until that has fetched them, or it is released."""

    sequence: int
    slot: int = -1  # of its recurrent state, which leaves the lease


class Snapshotted(NamedTuple):
    """A leased slot holds the recurrent state of a prefix, and is written no more."""

    sequence: int
    slot: int
    key: bytes


class Released(NamedTuple):
    sequence: int


class Fetched(NamedTuple):
    """The sequence's fetch is over, so its source's blocks need no pin."""

    sequence: int
    bytes_per_second: float  # 0 if it failed


Change = Drew | Filled | Advanced | Forked | Preempted | HandedOff | Snapshotted | Released | Fetched
