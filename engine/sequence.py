"""One choice of one request, as the scheduler tracks it."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from kvferry.engine.cache.keys import PrefixKeys
from kvferry.engine.cache.messages import Fetch, Handoff, ReceivedKV
from kvferry.engine.plan import SamplingMetadata
from kvferry.engine.request import Request, TokenLogprobs
from kvferry.engine.sampling.grammars import GrammarMatcher
from kvferry.engine.sampling.ngram import NgramProposer


class Status(Enum):
    WAITING = auto()  # for the manager to admit it, or to order a fetch. A preempted sequence is here again
    FETCHING = auto()  # its KV is on the way, so the manager isn't asked about it
    FETCHED = auto()  # it waits to be admitted, and will compute whatever the fetch didn't bring
    ADMITTED = auto()  # it has blocks, and has yet to get a share of a step
    RUNNING = auto()
    FINISHED = auto()  # or aborted, or handed off to another replica


@dataclass(slots=True)
class BlockTables:
    """The replica's copy of a sequence's tables, one for each layer group. The lease keeps it."""

    groups: list["array[int]"] = field(default_factory=list)
    published: int = 0  # blocks whose keys the manager has been told
    whole_from: tuple[int, ...] = ()  # in each table: an earlier block came with only its end
    shares_last: bool = False  # its last block is its parent's, and is copied before the next write


@dataclass(slots=True)
class StateSlots:
    """The slots of recurrent state that a running sequence has. The slot lease keeps it."""

    live: int = -1  # holds the state of its `planned` tokens, once the steps in flight have run
    snapshots: dict[int, int] = field(default_factory=dict)  # of its prompt, by position, until they are published
    rolling: int | None = None  # a snapshot of its reply, which moves on at each block's boundary
    rolling_at: int = 0
    drafts: list[int] = field(default_factory=list)  # one for each draft token of the step in flight
    committed: int = 0  # `computed` as of its last step here. Before the first, even its live slot awaits a copy

    def held(self) -> list[int]:
        rolling = [] if self.rolling is None else [self.rolling]
        return [self.live, *self.snapshots.values(), *rolling, *self.drafts] if self.live >= 0 else []


@dataclass(slots=True)
class DraftState:
    """What a model that drafts knows of a sequence. Its proposer keeps it."""

    rate: float | None = None  # how often the drafts are right
    computed: int = 0  # tokens that have the draft's KV
    version: int = 0  # of the sequence, when they were counted
    prefixes: list[int] = field(default_factory=list)  # a hash for each full block


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    request: Request
    choice: int
    tokens: list[int]  # the prompt, then what was generated
    keys: PrefixKeys | None  # None with prefix caching off
    status: Status = Status.WAITING
    version: int = 0  # changes when it stops running, which voids the steps in flight
    computed: int = 0  # tokens whose KV is committed
    planned: int = 0  # the same, with the steps in flight
    started: float = 0.0  # when its first step did, by the engine's clock
    cached_tokens: int | None = None  # known from its first admission
    tables: BlockTables = field(default_factory=BlockTables)
    state: StateSlots = field(default_factory=StateSlots)
    adapter_slot: int = -1  # known from its admission

    # KV from elsewhere: where it waits, the order to fetch it, and what came.
    handoff: Handoff | None = None
    fetch: Fetch | None = None
    received: ReceivedKV | None = None
    # Handed-over choices whose KV is only the prompt: the first fetches it, and its siblings fork from that.
    siblings: list["Sequence"] = field(default_factory=list)
    leader: int | None = None

    followers: list[int] = field(default_factory=list)  # choices that fork off once the prompt is computed
    scores: list[TokenLogprobs] | None = None  # of the prompt so far, while it is being scored
    pooled: int = 0  # the position from which hidden states have yet to be summed
    hidden_sum: NDArray[np.float64] | float = 0.0
    matcher: GrammarMatcher | None = None
    proposer: NgramProposer = field(default_factory=NgramProposer)
    draft: DraftState = field(default_factory=DraftState)
    max_tokens: int = field(init=False)
    final_length: int = field(init=False)  # the most tokens that it will compute: the last one is never fed back

    def __post_init__(self) -> None:
        self.max_tokens = self.request.params.max_tokens or 0
        self.final_length = len(self.request.prompt) + max(0, self.max_tokens - 1)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def runs_alone(self) -> bool:
        """A request that may have crashed replicas shares no step until it has yielded a token here."""
        return self.request.alone and self.generated == len(self.request.choices[self.choice])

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

    def sampling(self, row: int, generated: int, matcher: GrammarMatcher | None, drafts: list[int]) -> SamplingMetadata:
        """How to sample the token that follows its own and these drafts."""
        params = self.request.params
        banned = self.request.stop_ids if generated < params.min_tokens else frozenset()
        if words := self.request.bad_words:
            longest = max(map(len, words))
            end = (*self.tokens[max(len(self.request.prompt), len(self.tokens) - longest) :], *drafts)
            banned |= {word[-1] for word in words if len(word) == 1 or end[1 - len(word) :] == word[:-1]}
        history = self.tokens + drafts if params.has_penalties else []
        allowed, banned = (matcher.allowed(banned), frozenset()) if matcher else (None, banned)
        return SamplingMetadata(row, params, self.choice, generated, banned, history, allowed)
