"""Reads text that arrives in pieces.

Each method is a generator that yields when it needs more text, so a parser is written as if the text were whole. No
method's result depends on where the text was cut, and none holds back more than a marker's length.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

Result = TypeVar("Result")
Steps = Generator[None, None, Result]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._mark: int | None = None  # in `_text`
        self._marked: list[str] = []  # what earlier pieces had after the mark

    def add(self, text: str, last: bool) -> None:
        if self._mark is not None:
            self._marked.append(self._text[self._mark : self._at])
            self._mark = 0
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def until(self, markers: tuple[str, ...], sink: Sink) -> Steps[str]:
        """Pass text on up to the first marker. Returns that marker, which is read, or "" at the end."""
        whole, whole_or_begun = _patterns(markers)
        while True:
            text, start = self._text, self._at
            found = (whole if self._ended else whole_or_begun).search(text, start)
            self._at = found.start() if found else len(text)
            if self._at > start:
                sink(text[start : self._at])
            if found and found.lastindex:
                self._at = found.end()
                return found[0]
            if self._ended:
                return ""
            yield

    def span(self, characters: re.Pattern[str] = SPACE) -> Steps[str]:
        """Read a run of a class of characters."""
        pieces = []
        while True:
            found = characters.match(self._text, self._at)
            assert found
            pieces.append(found[0])
            self._at = found.end()
            if self._at < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def peek(self, *options: str) -> Steps[str]:
        """The option that comes next, or "". No option may begin with another."""
        while True:
            for option in options:
                if self._text.startswith(option, self._at):
                    return option
            left = len(self._text) - self._at
            if self._ended or not any(left < len(each) and each.startswith(self._text[self._at :]) for each in options):
                return ""
            yield

    def take(self, *options: str) -> Steps[str]:
        """Read the option that comes next, if one does."""
        found = yield from self.peek(*options)
        self._at += len(found)
        return found

    def characters(self, count: int) -> Steps[str]:
        """Read this many characters, or all that are left."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        found = self._text[self._at : self._at + count]
        self._at += len(found)
        return found

    def unread(self, found: str) -> None:
        """Put back what `until`, `take` or `characters` has just returned."""
        self._at -= len(found)

    def mark(self) -> None:
        self._mark, self._marked = self._at, []

    def unmark(self) -> str:
        """Returns what was read since the mark, if there is one."""
        if self._mark is None:
            return ""
        read = "".join(self._marked) + self._text[self._mark : self._at]
        self._mark, self._marked = None, []
        return read

    def rewind(self, read: str) -> None:
        """Put back what `unmark` has just returned."""
        if len(read) <= self._at:
            self._at -= len(read)
        else:
            self._text, self._at = read + self._text[self._at :], 0


@lru_cache(256)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One that finds a marker, as its group, and one that also finds a marker's beginning at the end of a text."""
    never = "(?!)"
    beginnings = {marker[:size] for marker in markers for size in range(1, len(marker))}
    begun = "|".join(map(re.escape, beginnings)) or never
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or never
    # Where one marker begins with another, the longer wins, and so is waited for.
    return re.compile(f"({whole})"), re.compile(rf"(?:{begun})\Z|({whole})")
