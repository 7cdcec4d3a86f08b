"""One choice of one request, as the scheduler tracks it."""

from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvferry.engine.cache.keys import PrefixKeys
from kvferry.engine.cache.messages import Parcel
from kvferry.engine.request import Request, TokenLogprobs
from kvferry.engine.sampling.grammars import Guide
from kvferry.engine.sampling.lookup import Lookup


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    request: Request
    choice: int
    tokens: list[int]  # the prompt, then what was generated
    keys: PrefixKeys | None  # None with prefix caching off
    followers: list[int] = field(default_factory=list)  # choices that fork off once the prompt is computed
    scores: list[TokenLogprobs] | None = None  # of the prompt so far, while it is being scored
    pooled: int = 0  # the position from which hidden states have yet to be summed
    hidden_sum: NDArray[np.float64] | float = 0.0
    guide: Guide | None = None
    lookup: Lookup = field(default_factory=Lookup)
    cached_tokens: int | None = None  # known from its first admission
    alone: bool = False
    warming: bool = False  # it has no real tokens, and only brings a prefix into the cache

    fetching: bool = False  # its KV is on the way, so it isn't asked for
    may_fetch: bool = True  # once: after that it computes what it lacks
    fetch_is_pinned: bool = False  # its parcel is right only while the manager keeps the source pinned
    parcel: Parcel | None = None

    computed: int = 0  # tokens whose KV is committed
    planned: int = 0  # the same, with the steps in flight
    stepless: bool = True  # it has been in no step yet
    stint: int = 0  # changes when it stops running, which voids the steps in flight

    # The replica's copy of its block tables.
    tables: list["array[int]"] = field(default_factory=list)
    published: int = 0  # blocks whose keys the manager has been told
    whole_from: tuple[int, ...] = ()  # in each table: an earlier block came with only its end
    borrowed: bool = False  # its last block is its parent's, and is copied before the next write

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def is_gathering(self) -> bool:
        """Whether it has results for part of its prompt, which don't travel with its KV."""
        return self.scores is not None or self.request.embedding is not None

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache: not the last, nor any that has yet to be scored or pooled."""
        if self.request.embedding:
            return self.pooled
        return len(self.tokens) - 1 if self.scores is None else len(self.scores)

    @property
    def max_tokens(self) -> int:
        return self.request.params.max_tokens or 0

    @property
    def final_length(self) -> int:
        """The most tokens that it will compute: the last one sampled is never fed back."""
        return len(self.request.prompt) + max(0, self.max_tokens - 1)
