"""`<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]`, as Granite 3 writes. It often leaves the marker out."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvferry.engine.request import ThinkingSpan
from kvferry.engine.text.formats.base import CallFormat
from kvferry.engine.text.formats.json_calls import list_grammar, read_list
from kvferry.engine.text.json_text import quoted
from kvferry.engine.text.lark import Lark
from kvferry.engine.text.reader import Reader
from kvferry.engine.text.scanner import Steps
from kvferry.engine.text.tool_use import Tool

THINKING = ThinkingSpan("Here is my thought process:", "Here is my response:", gap="\n\n")


class Granite(CallFormat):
    signs = (r"<\|tool_call\|>",)
    openers = ("<|tool_call|>", "<tool_call>")
    bare = r"\s*\[[\s{]"
    has_tool_role = True

    def read_calls(self, reader: Reader) -> Steps[None]:
        return read_list(reader)

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        return list_grammar(lark, tools, parallel)

    def write_calls(self, functions: Sequence[Mapping[str, Any]]) -> str:
        return self.openers[0] + quoted(functions)
