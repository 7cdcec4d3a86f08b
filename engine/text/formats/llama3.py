"""`{"name": "f", "parameters": {"a": 1}}` as the whole reply, or after `<|python_tag|>`. Semicolons part calls."""

import re
from collections.abc import Sequence

from kvferry.engine.text.formats.base import CallFormat
from kvferry.engine.text.formats.json_calls import call_grammar, read_call
from kvferry.engine.text.lark import Lark
from kvferry.engine.text.reader import Reader
from kvferry.engine.text.scanner import Steps
from kvferry.engine.text.tool_use import Tool

SEPARATOR = re.compile(r"[\s;]*")


class Llama3(CallFormat):
    signs = ("ipython", r'"parameters\\*":')
    openers = ("<|python_tag|>",)
    ends = ("<|eom_id|>",)
    bare = r"\s*\{"

    def read_calls(self, reader: Reader) -> Steps[None]:
        before = reader.calls
        yield from read_call(reader)
        while reader.calls > before and not reader.in_call:
            yield from reader.span(SEPARATOR)
            if not (yield from reader.attempt(read_call(reader))):
                return

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = call_grammar(lark, tools, "parameters")
        return f'{call} ("; " {call})*' if parallel else call
