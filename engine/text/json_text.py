"""Reads and writes JSON a piece at a time."""

import json
import re
from contextlib import suppress

from kvferry.engine.text.scanner import Scanner, Sink, Steps

SURROGATE = re.compile("[\ud800-\udfff]")
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
# Templates write some values as Python does, so models do too.
CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}

quoted = json.JSONEncoder(ensure_ascii=False).encode


def escaped(text: str) -> str:
    """Part of a string's inside."""
    return quoted(text)[1:-1]


def scalar(word: str) -> str | None:
    """The JSON of a number, a boolean or null. None if the word is none of them."""
    return word if NUMBER.fullmatch(word) else CONSTANTS.get(word)


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def copy_value(scanner: Scanner, sink: Sink) -> Steps[bool]:
    """Pass on the string, array or object that comes next, unchecked. False if the text ends, or a tag comes, first."""
    depth = 0
    while True:
        found = yield from scanner.until(('"', "{", "[", "}", "]", "<"), sink)
        if found in ("", "<"):
            scanner.unread(found)
            return False
        sink(found)
        if found != '"':
            depth += 1 if found in "{[" else -1
        elif not (yield from _copy_rest_of_string(scanner, sink)):
            return False
        if depth <= 0:
            return True


def _copy_rest_of_string(scanner: Scanner, sink: Sink) -> Steps[bool]:
    while (found := (yield from scanner.until(('"', "\\"), sink))) == "\\":
        sink(found + (yield from scanner.characters(1)))
    sink(found)
    return bool(found)


def read_string(scanner: Scanner) -> Steps[str | None]:
    """The value of the string that comes next, if a valid one does."""
    pieces: list[str] = []
    if (yield from scanner.peek('"')) and (yield from copy_value(scanner, pieces.append)):
        with suppress(ValueError):
            return SURROGATE.sub("\ufffd", json.loads("".join(pieces), strict=False))
    return None


def copy_first_string(scanner: Scanner, sink: Sink) -> Steps[None]:
    """Pass on the text of an object's first member. If that is no string, pass on the object's JSON."""
    scanner.mark()
    yield from scanner.until((":",), len)
    yield from scanner.span()
    is_string = yield from scanner.take('"')
    head = scanner.unmark()
    if not is_string:
        scanner.rewind(head)
        yield from scanner.until((), sink)
        return
    while (yield from scanner.until(('"', "\\"), sink)) == "\\":
        sink((yield from _read_escape(scanner)))


def _read_escape(scanner: Scanner) -> Steps[str]:
    """What follows a backslash. One that JSON doesn't have stays as it was written."""
    escape = "\\" + (yield from scanner.characters(1))
    if escape == "\\u":
        escape += yield from scanner.characters(4)
        is_first_of_pair = re.fullmatch("[dD][89abAB]..", escape[2:])
        if is_first_of_pair and (yield from scanner.take("\\u")):
            escape += "\\u" + (yield from scanner.characters(4))
    try:
        return SURROGATE.sub("\ufffd", json.loads(f'"{escape}"'))
    except ValueError:
        return escape
