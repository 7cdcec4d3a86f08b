"""`<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>`: JSON with bare keys, and a token for the quotation mark."""

import re
from collections.abc import Sequence

from kvferry.engine.request import ThinkingSpan
from kvferry.engine.text.formats.base import NAME, CallFormat, skip_closer
from kvferry.engine.text.formats.parameters import Parameter, members_grammar
from kvferry.engine.text.json_text import copy_value, escaped, quoted, scalar
from kvferry.engine.text.lark import ANY_TEXT, Lark, either, literal
from kvferry.engine.text.reader import Reader
from kvferry.engine.text.scanner import Steps
from kvferry.engine.text.tool_use import Tool

OPENER, CLOSER, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
THINKING = ThinkingSpan("<|channel>thought\n", "<channel|>", anywhere=True)
WORD = re.compile(r'[^][{},:"<]*')
BARE_KEY = "[A-Za-z_$][A-Za-z0-9_.$-]*"
DEEPEST = 5  # below this, which only a recursive schema is likely to reach, a grammar has values written as JSON


class Gemma4(CallFormat):
    signs = (r"<\|tool_call>",)
    openers = (OPENER,)
    markers = (CLOSER, QUOTE)
    ends = ("<|tool_response>",)

    def read_calls(self, reader: Reader) -> Steps[None]:
        if not (yield from reader.take("call:")):
            return
        name = yield from reader.span(NAME)
        if name in reader.tools and (yield from reader.peek("{")):
            reader.start_call(name)
            yield from _copy_as_json(reader)
            yield from skip_closer(reader, CLOSER)

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        functions = (f"{literal(f'call:{tool.name}')} {_value(lark, Parameter.of(tool), 0)}" for tool in tools)
        call = lark.rule(f"{either(functions)} {lark.markup(CLOSER)}")
        return f"{call} ({lark.markup(OPENER)} {call})*" if parallel else call


def _copy_as_json(reader: Reader) -> Steps[None]:
    """JSON's own strings are read too."""
    depth = 0
    while reader.in_call:
        word = (yield from reader.span(WORD)).strip()
        found = yield from reader.take(QUOTE, *'[]{},:"')
        if word:
            reader.arguments((found != ":" and scalar(word)) or quoted(word))
        if not found:
            return
        if found == QUOTE:
            reader.arguments('"')
            if (yield from reader.until((QUOTE,), lambda text: reader.arguments(escaped(text)))):
                reader.arguments('"')
        elif found == '"':
            reader.unread(found)
            yield from copy_value(reader, reader.arguments)
        else:
            reader.arguments(f"{found} " if found in ",:" else found)
            depth += (found in "[{") - (found in "]}")
            if not depth:
                reader.end_call()


def _value(lark: Lark, parameter: Parameter, depth: int) -> str:
    if parameter.is_bare:
        item = _string(lark, parameter.bare_terminal())
    elif parameter.is_any_object:
        item = _any_object(lark)
    elif depth < DEEPEST and (members := parameter.members) is not None:
        # The template sorts keys, so the model is used to that order.
        ordered = sorted(members.items(), key=lambda member: member[0].lower())
        items = [(f"{_key(key)} {_value(lark, each, depth + 1)}", required) for key, (each, required) in ordered]
        item = '"{" ' + members_grammar(lark, items, '","') + ' "}"'
    elif depth < DEEPEST and (each := parameter.items):
        element = _value(lark, each, depth + 1)
        item = f'"[" ({element} ("," {element})*)? "]"'
    else:
        return lark.json(parameter.schema, parameter.root)
    return lark.rule(f'{item} | "null"' if depth and "null" in parameter.types else item)


def _key(key: str) -> str:
    return literal(f"{key if re.fullmatch(BARE_KEY, key) else quoted(key)}:")


def _string(lark: Lark, terminal: str) -> str:
    return f"{lark.markup(QUOTE)} {lark.through(lark.text(terminal, without=[QUOTE]), QUOTE)}"


def _any_object(lark: Lark) -> str:
    scalars = lark.json({"type": ["number", "boolean", "null"]})
    array = '"[" (any_value ("," any_value)*)? "]"'
    lark.define("any_value", either([_string(lark, f"/{ANY_TEXT}/"), scalars, array, "any_object"]))
    member = f"/{BARE_KEY}:/ any_value"
    return lark.define("any_object", f'"{{" ({member} ("," {member})*)? "}}"')
