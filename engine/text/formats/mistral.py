"""Mistral's three spellings, from the oldest.

[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}
[TOOL_CALLS]f[ARGS]{"a": 1}
"""

from collections.abc import Sequence

from kvferry.engine.request import ThinkingSpan
from kvferry.engine.text.formats.base import NAME, CallFormat
from kvferry.engine.text.formats.json_calls import list_grammar, read_arguments, read_list
from kvferry.engine.text.formats.parameters import enforced_schema
from kvferry.engine.text.lark import Lark, either, literal
from kvferry.engine.text.reader import Reader
from kvferry.engine.text.scanner import Steps
from kvferry.engine.text.tool_use import Tool

OPENER, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
THINKING = ThinkingSpan("[THINK]", "[/THINK]")


class Mistral(CallFormat):
    signs = (r"\[TOOL_CALLS\]",)
    openers = (OPENER,)
    markers = (CALL_ID, ARGS)

    def read_calls(self, reader: Reader) -> Steps[None]:
        yield from reader.span()
        if not (name := (yield from reader.span(NAME))):
            yield from read_list(reader)
            return
        if (yield from reader.take(CALL_ID)):
            yield from reader.span(NAME)
        yield from reader.take(ARGS)
        yield from read_arguments(reader, name)

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """The model chooses its spelling."""
        between = f"({lark.markup(CALL_ID)} /[A-Za-z0-9]{{9}}/)? {lark.markup(ARGS)}"
        call = lark.rule(either(f"{literal(tool.name)} {between} {lark.json(enforced_schema(tool))}" for tool in tools))
        named = f"{call} ({lark.markup(OPENER)} {call})*" if parallel else call
        return f'{named} | " "? {list_grammar(lark, tools, parallel)}'
