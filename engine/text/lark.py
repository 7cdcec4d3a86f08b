"""Builds a grammar in llguidance's Lark. An item is any text that may stand on the right side of a rule."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

from kvferry.engine.text.json_text import SURROGATE

ANY_TEXT = "(?s:.*)"
CPU_SECONDS = 0.8

Schema = dict[str, Any]


class Unenforceable(Exception):
    """Its text is the reason, as a clause."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    if SURROGATE.search(pattern):  # the grammar's check will refuse it
        return literal(pattern)
    return f"/{regex_to_lark(pattern)}/" if pattern else '""'


def either(items: Iterable[str]) -> str:
    return f"({' | '.join(items)})"


class Lark:
    """llguidance's lexer takes the longest terminal and never backs up. So where one literal begins with another that
    may stand in the same place, what follows the shorter one must not look like the rest of the longer.
    """

    def __init__(
        self, split: Callable[[str], list[int | str]], special: Sequence[int], json_item: Callable[[Any, Schema], str]
    ) -> None:
        """`split` parts a text into special tokens and the text between them. `special` lacks the end tokens."""
        self._split, self._special, self._json_item = split, special, json_item
        self._names: dict[tuple[str, str], str] = {}
        self._rules: dict[str, str] = {}
        self._deadline = time.thread_time() + CPU_SECONDS

    def grammar(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in {"start": start, **self._rules}.items())

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def define(self, name: str, body: str) -> str:
        """For a rule that refers to itself."""
        self._rules[name] = body
        return name

    def json(self, schema: Any, root: Schema | None = None) -> str:
        return self.rule(self._json_item(schema, schema if root is None else root))

    def markup(self, text: str) -> str:
        """Text that may have special tokens in it, which no literal matches."""
        return _items(self._split(text))

    def text(self, allowed: str = f"/{ANY_TEXT}/", without: Sequence[str] = ()) -> str:
        """A terminal for text that has none of some markers in it, even spelled out."""
        markers = either(map(literal, without))
        return self._named("TEXT", f"({allowed}) & ~(/{ANY_TEXT}/ {markers} /{ANY_TEXT}/)" if without else allowed)

    def through(self, text: str, marker: str) -> str:
        """A terminal, followed by a marker that it doesn't contain."""
        first, *rest = self._split(marker)
        if isinstance(first, int):
            return f"{text} {_items([first, *rest])}"
        return f"{self._named('rule', f'{text} {literal(first)}', '' if rest else '[lazy]')} {_items(rest)}"

    def anything_through(self, marker: str, without: Sequence[str] = ()) -> str:
        """Any text and special tokens up to a marker. A model may well mention a tag while it thinks."""
        markers = (marker, *without)
        text, left_out = self.text(without=markers), {piece for each in markers for piece in self._split(each)}
        allowed = [token for token in self._special if token not in left_out]
        runs = [[token for _, token in run] for _, run in groupby(enumerate(allowed), lambda pair: pair[1] - pair[0])]
        ranges = ",".join(f"{run[0]}-{run[-1]}" for run in runs)
        return f"({text} <[{ranges}]>)* {self.through(text, marker)}" if runs else self.through(text, marker)

    def _named(self, kind: str, body: str, options: str = "") -> str:
        if time.thread_time() > self._deadline:
            raise Unenforceable(f"it takes over {CPU_SECONDS} s to read")
        name = self._names.setdefault((kind + options, body), f"{kind}{len(self._names)}")
        self._rules[name + options] = body
        return name


def _items(pieces: Iterable[int | str]) -> str:
    return " ".join(f"<[{piece}]>" if isinstance(piece, int) else literal(piece) for piece in pieces)
