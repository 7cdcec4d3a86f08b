"""Drafts a sequence's next tokens from what followed its last few tokens when they occurred before."""

import sys

from kvferry.engine.settings import LOOKUP

# By the length of the match, from one token on: how often the next token is taken to be right before any is seen.
FIRST_RATES = (0.1, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
LEARNING = 0.2
FREE_ROWS = 8  # a step's reading of the weights takes about as long as computing this many rows


class NgramProposer:
    """It learns from every token, drafted or not, so it backs off and recovers at no cost."""

    def __init__(self, lookup: range = LOOKUP) -> None:
        self._lookup = lookup
        self._text = ""  # a character for each token, since a string's search is fast
        self._rates = list(FIRST_RATES)
        self._matched = 0  # the last tokens that are also those before `_source`
        self._source = 0

    def propose(self, tokens: list[int], most: int, sharing: int) -> list[int]:
        """Only drafts that are likely to repay their row. That takes more when `sharing` sequences are in a step."""
        self._follow(tokens)
        drafts: list[int] = []
        chance, period = 1.0, len(tokens) - self._source
        while self._matched and len(drafts) < most:
            chance *= self._rates[min(self._matched + len(drafts), len(FIRST_RATES)) - 1]
            if chance < sharing / (sharing + FREE_ROWS):
                break
            drafts.append(tokens[self._source + len(drafts) % period])
        return drafts

    def _follow(self, tokens: list[int]) -> None:
        new = tokens[len(self._text) :]
        self._text += "".join(chr(token % (sys.maxunicode + 1)) for token in new)
        for token in new:
            if not self._matched:
                break
            right, kind = tokens[self._source] == token, min(self._matched, len(FIRST_RATES)) - 1
            self._rates[kind] += LEARNING * (right - self._rates[kind])
            self._matched, self._source = self._matched + 1 if right else 0, self._source + 1
        if not self._matched:
            self._search()

    def _search(self) -> None:
        """For the longest match, and the latest of those."""
        end = len(self._text) - 1
        for length in self._lookup:
            if length > len(self._text) or (at := self._text.rfind(self._text[-length:], 0, end)) < 0:
                return
            self._matched, self._source = length, at + length
            end = self._source
