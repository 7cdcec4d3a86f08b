"""Says which tokens may come next in a choice: those that its grammar allows, within its thinking budget."""

import codecs
import copy
import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from kvferry.engine.request import ThinkingSpan
from kvferry.engine.text.thinking import ThinkingTracker

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class ThinkingBudget:
    """Once a choice has thought for its budget, the closer's tokens are forced."""

    def __init__(self, span: ThinkingSpan, vocabulary: "LLTokenizer") -> None:
        assert span.budget is not None
        self._budget, self._vocabulary = span.budget, vocabulary
        self._closer = vocabulary.tokenize_str(span.closer, parse_special=True)
        self._tracker = ThinkingTracker(span)
        self._written = 0  # of the closer's tokens

    @property
    def forced(self) -> int | None:
        tracker = self._tracker
        if not tracker.inside or tracker.tokens < self._budget:
            return None
        _, whole = codecs.utf_8_decode(tracker.tail, "ignore", False)
        is_within_character = whole < len(tracker.tail)
        return None if is_within_character else self._closer[self._written]

    @property
    def is_past(self) -> bool:
        return self._tracker.is_past

    def advance(self, token: int) -> None:
        if not self.is_past:
            self._written = (self._written + 1) % len(self._closer) if token == self.forced else 0
            self._tracker.add(self._vocabulary.decode_bytes([token]))
            self._written *= self._tracker.inside

    def copy(self) -> "ThinkingBudget":
        other = copy.copy(self)
        other._tracker = copy.copy(self._tracker)
        return other


class GrammarMatcher:
    """One choice's place in its grammar. Advancing a new one over the choice's tokens rebuilds it."""

    def __init__(self, matcher: "LLMatcher | None", budget: ThinkingBudget | None, vocab_size: int) -> None:
        """With no matcher, only the budget limits the choice."""
        self._matcher, self._budget, self._vocab_size = matcher, budget, vocab_size

    @property
    def is_over(self) -> bool:
        return self._matcher is not None and self._matcher.is_stopped()

    @property
    def is_spent(self) -> bool:
        """It will allow every token from here on, so it can be dropped."""
        return self._matcher is None and (self._budget is None or self._budget.is_past)

    @property
    def error(self) -> str | None:
        if self._matcher is None or not self._matcher.is_error():
            return None
        return f"The constraint can't be followed any further: {reason(self._matcher)}. Simplify it."

    def allowed(self, banned: Collection[int]) -> bytes | None:
        """A bit for each token, or None for all of them. A ban that would leave none is lifted."""
        size = -(-self._vocab_size // 32) * 4  # as llguidance's masks are
        if self._budget and (forced := self._budget.forced) is not None:
            return (1 << forced).to_bytes(size, "little")
        if self._matcher is None and not banned:
            return None
        mask = self._matcher.compute_bitmask() if self._matcher else b"\xff" * size
        fewer = bytearray(mask)
        for token in banned:
            fewer[token // 8] &= ~(1 << token % 8)
        return bytes(fewer) if fewer.strip(b"\0") else mask

    def advance(self, token: int) -> None:
        if self._matcher:
            self._matcher.consume_token(token)
        if self._budget:
            self._budget.advance(token)

    def copy(self) -> "GrammarMatcher":
        matcher, budget = self._matcher and self._matcher.deep_copy(), self._budget and self._budget.copy()
        return GrammarMatcher(matcher, budget, self._vocab_size)


def reason(matcher: "LLMatcher") -> str:
    """Without the lines that quote our grammar."""
    lines = (
        line.strip()
        for line in matcher.get_error().splitlines()
        if " | " not in line[:9] and "<non-verbose" not in line
    )
    reason = re.sub(r"^at \d+\(\d+\): ", "", " ".join(filter(None, lines))).rstrip(".")
    return reason if len(reason) <= 300 else f"{reason[:150]} ... {reason[-150:]}"
