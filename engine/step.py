"""What the scheduler remembers of a plan until it has run."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvferry.engine.decode_batch import Member
from kvferry.engine.plan import Plan
from kvferry.engine.sequence import Sequence


class Entry(NamedTuple):
    """A sequence's part in a step."""

    sequence: Sequence
    version: int
    start: int
    end: int
    samplings: slice
    scores: slice
    pools: slice
    drafts: list[int]  # the tokens from `end` on, each with a row and a sampling after the sequence's own


@dataclass
class Step:
    """A plan in flight. Steps are committed in the order of planning, or rolled back in the reverse."""

    plan: Plan
    granted: int
    entries: list[Entry] = field(default_factory=list)
    rows: int = 0
    members: list[Member] = field(default_factory=list)  # of the decode batch, before the entries
