"""A call as a JSON object, `{"name": ..., "arguments": {...}}`, alone or in a list. Several formats use it."""

import re
from collections.abc import Sequence

from kvferry.engine.text.formats.parameters import enforced_schema
from kvferry.engine.text.json_text import copy_value, quoted, read_string
from kvferry.engine.text.lark import Lark, either, literal
from kvferry.engine.text.reader import Reader
from kvferry.engine.text.scanner import Steps
from kvferry.engine.text.tool_use import Tool

ARGUMENT_KEYS = ("arguments", "parameters")
SEPARATOR = re.compile(r"[\s,]*")


def read_arguments(reader: Reader, name: str) -> Steps[bool]:
    """Start a call if an object comes next. False unless it is then read whole."""
    yield from reader.span()
    if name not in reader.tools or not (yield from reader.peek("{")):
        return False
    reader.start_call(name)
    if (yield from copy_value(reader, reader.arguments)):
        reader.end_call()
    return not reader.in_call


def read_call(reader: Reader) -> Steps[None]:
    """Arguments stream if the name comes first, as models nearly always write it."""
    yield from reader.span()
    if not (yield from reader.take("{")):
        return
    name, held = None, ["{}"]
    while key := (yield from _read_key(reader)):
        if key in ARGUMENT_KEYS and (yield from reader.peek("{")):
            if name:
                if (yield from read_arguments(reader, name)):
                    yield from _skip_members(reader)
                return
            held.clear()
            yield from copy_value(reader, held.append)
            continue
        value = yield from read_string(reader)
        if key == "name" and value in reader.tools:
            name = value
        elif key in ARGUMENT_KEYS and value and value.startswith("{"):
            held = [value]
        elif key not in ("id", "type") or value is None:
            return
    if name and key is not None and (yield from reader.take("}")):
        reader.start_call(name)
        reader.arguments("".join(held))
        reader.end_call()


def read_list(reader: Reader) -> Steps[None]:
    yield from reader.span()
    if not (yield from reader.take("[")):
        return
    before = reader.calls
    yield from read_call(reader)
    while reader.calls > before and not reader.in_call:
        yield from reader.span(SEPARATOR)
        if (yield from reader.take("]")) or not (yield from reader.attempt(read_call(reader))):
            return


def _read_key(reader: Reader) -> Steps[str | None]:
    """Returns "" if no member comes next, and None if a broken one does."""
    yield from reader.span(SEPARATOR)
    if not (yield from reader.peek('"')):
        return ""
    key = yield from read_string(reader)
    yield from reader.span()
    if not (key and (yield from reader.take(":"))):
        return None
    yield from reader.span()
    return key


def _skip_members(reader: Reader) -> Steps[None]:
    """Those after the arguments, such as the id that Mistral's models make up."""
    while (yield from _read_key(reader)):
        yield from read_string(reader)
    yield from reader.take("}")


def call_grammar(lark: Lark, tools: Sequence[Tool], key: str = "arguments") -> str:
    def call(tool: Tool) -> str:
        head = f'{{"name": {quoted(tool.name)}, "{key}": '
        return f'{literal(head)} {lark.json(enforced_schema(tool))} "}}"'

    return lark.rule(either(map(call, tools)))


def list_grammar(lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
    call = call_grammar(lark, tools)
    return f'"[" {call} (", " {call})* "]"' if parallel else f'"[" {call} "]"'
