"""Drafts from a model on the ranks: one pass for each token, over all the sequences for which another pays.

The draft's KV lies under the block numbers of one of the target's tables, in a store of its own. So it is shared and
freed with the target's, and the cache manager never hears of it.
"""

from abc import abstractmethod
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from kvferry.engine.cache.layout import HOLE
from kvferry.engine.lease import Lease
from kvferry.engine.plan import Chunk, Draft, DraftPass, Plan
from kvferry.engine.sampling.grammars import GrammarMatcher
from kvferry.engine.sequence import Sequence
from kvferry.engine.speculation.payoff import LEARNING, SLOW_LEARNING, TRIAL_LEARNING, Payoff
from kvferry.engine.speculation.proposer import Proposer
from kvferry.engine.step import Step


@dataclass(eq=False)
class Continuation:
    """A sequence's drafts for one step."""

    sequence: Sequence
    start: int  # the position of the first
    most: int
    rate: float  # how often its sequence's drafts are right
    drafts: list[Draft] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)  # all their tokens, or all but the last if that isn't worth a row
    chance: float = 1.0  # that all of those are right
    matcher: GrammarMatcher | None = None

    @property
    def is_sampled(self) -> bool:
        return bool(self.sequence.request.params.temperature)


class Feed(NamedTuple):
    """A sequence's rows in a pass."""

    sequence: Sequence
    start: int
    tokens: list[int]
    continuation: Continuation | None  # which gets a draft from the last row
    hidden_row: int = 0  # for a layer that reads hidden states: where the first row's is


class ModelProposer(Proposer):
    lag = 0  # a token's row has the position of the token this far before it

    def __init__(self, run: Callable[[DraftPass], list[Draft]], lease: Lease, group: int, context: int) -> None:
        """`group` is the layer group whose table it uses, and `context` is the draft's own."""
        self._run, self._lease, self._group, self._context = run, lease, group, context
        self.payoff = Payoff()
        self._proposed: list[Continuation] = []
        self._is_trial = False
        self._seconds = 0.0  # of the passes for the coming step

    def propose(self, wanted: Mapping[Sequence, int], sharing: int, rows: int) -> Mapping[Sequence, list[int]]:
        self._proposed, self._seconds = [], 0.0
        possible = [self._begin(sequence, most) for sequence, most in wanted.items() if self._can_draft(sequence)]
        chosen = self._choose([each for each in possible if each.most > 0], sharing, rows)
        feeds, is_first = self._first_feeds(chosen), True
        while feeds:
            last_rows = self._pass(feeds, is_first)
            going_on = [each for each in last_rows if self._keep_last(each, sharing)]
            rows -= len(going_on)
            going_on = self._with_room(self._paying(going_on, sharing, rows))
            feeds = [
                Feed(each.sequence, each.start + len(each.kept) - 1 - self.lag, each.kept[-1:], each, last_rows[each])
                for each in going_on
            ]
            is_first = False
        self._proposed = chosen
        return {each.sequence: each.kept for each in chosen}

    def observe(self, step: Step, seconds: float) -> None:
        if not step.entries:
            return
        for each in self._proposed:
            self._learn(each)
        self._proposed = []
        if all(entry.end - entry.start == 1 for entry in step.entries):
            tokens = sum(len(entry.sequence.tokens) - entry.end for entry in step.entries)
            self.payoff.stepped(len(step.entries), step.rows, tokens, seconds, self._seconds)

    @abstractmethod
    def _first_feeds(self, chosen: list[Continuation]) -> list[Feed]:
        """The rows that bring the draft's KV up to the sequences' last tokens."""

    def _can_draft(self, sequence: Sequence) -> bool:
        return sequence.planned == len(sequence.tokens) - 1

    def _repays_catching_up(self, continuation: Continuation, sharing: int) -> bool:
        return True

    def _accepted(self, continuation: Continuation, count: int) -> None:
        """This many of its drafts were right."""

    def _begin(self, sequence: Sequence, most: int) -> Continuation:
        state, start = sequence.draft, len(sequence.tokens)
        rate = self.payoff.rate if state.rate is None else state.rate
        state.rate = rate + SLOW_LEARNING * (self.payoff.rate - rate)  # so that one that has stopped tries again
        return Continuation(sequence, start, min(most, self._context - start), state.rate)

    def _choose(self, possible: list[Continuation], sharing: int, rows: int) -> list[Continuation]:
        self._is_trial = False
        if not possible or rows <= 0:
            return []
        chosen = self._paying([each for each in possible if self._repays_catching_up(each, sharing)], sharing, rows)
        self._is_trial = self.payoff.is_time_for_trial(bool(chosen))
        chosen = self._with_room([min(possible, key=lambda each: each.start)] if self._is_trial else chosen)
        for each in chosen:
            each.matcher = each.sequence.matcher and each.sequence.matcher.copy()
        return chosen

    def _paying(self, continuations: list[Continuation], sharing: int, rows: int) -> list[Continuation]:
        """Those that gain most from one more draft, or none if together they don't repay the pass."""
        unfinished = (each for each in continuations if len(each.kept) < each.most)
        gains = {each: self.payoff.gain(each.chance * each.rate, sharing) for each in unfinished}
        best = sorted((each for each in gains if gains[each] > 0), key=lambda each: -gains[each])[:rows]
        return best if best and self.payoff.repays((gains[each] for each in best), len(best)) else []

    def _with_room(self, continuations: list[Continuation]) -> list[Continuation]:
        """Those that have a block for one more draft."""
        ends = {each: each.start + len(each.kept) + 1 for each in continuations}
        return [each for each, end in ends.items() if self._lease.extend(each.sequence, end) == end]

    def _pass(self, feeds: list[Feed], is_first: bool) -> dict[Continuation, int]:
        """Add a draft to the feeds' continuations. Returns the row that each came from."""
        plan = Plan([])
        last_rows: dict[Continuation, int] = {}
        hidden_rows: list[int] = []
        for sequence, start, tokens, continuation, hidden_row in feeds:
            plan.chunks.append(Chunk(start, tokens, [self._table(sequence)]))
            hidden_rows += range(hidden_row, hidden_row + len(tokens))
            if continuation:
                row, kept = len(hidden_rows) - 1, continuation.kept
                plan.samplings.append(
                    sequence.sampling(row, sequence.generated + len(kept), continuation.matcher, kept)
                )
                last_rows[continuation] = row
        began = perf_counter()
        drafts = self._run(DraftPass(plan, hidden_rows, is_first))
        seconds = perf_counter() - began
        self._seconds += seconds
        if drafts:  # or else nothing has waited for the device
            self.payoff.draft.add(len(hidden_rows), seconds)
        for continuation, draft in zip(last_rows, drafts, strict=True):
            continuation.drafts.append(draft)
        return last_rows

    def _table(self, sequence: Sequence) -> "array[int]":
        """Where a window has let a block go, the draft reads its one empty block."""
        table, layout = sequence.tables.groups[self._group], self._lease.layout
        if layout.groups[self._group].keeps_all:
            return table
        return array("i", (layout.num_blocks if block == HOLE else block for block in table))

    def _keep_last(self, continuation: Continuation, sharing: int) -> bool:
        """Give its newest draft a row in the step, if that is worth it and the reply could go on after it."""
        (token, confidence), matcher = continuation.drafts[-1], continuation.matcher
        chance = continuation.chance * self.payoff.chance(confidence, continuation.is_sampled)
        if not confidence or token in continuation.sequence.request.stop_ids or self.payoff.gain(chance, sharing) <= 0:
            return False
        if matcher:
            matcher.advance(token)
            if matcher.is_over:
                return False
        continuation.kept.append(token)
        continuation.chance = chance
        return True

    def _learn(self, continuation: Continuation) -> None:
        """Also from a draft that had no row: the step has sampled its position all the same."""
        sequence, rate, count = continuation.sequence, continuation.rate, 0
        for (draft, confidence), token in zip(continuation.drafts, sequence.tokens[continuation.start :], strict=False):
            self.payoff.learn(confidence, continuation.is_sampled, draft == token, self._is_trial)
            rate += (TRIAL_LEARNING if self._is_trial else LEARNING) * ((draft == token) - rate)
            if draft != token:
                break
            count += 1
        sequence.draft.rate = rate
        self._accepted(continuation, count)
