"""`<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`, as Qwen 2.5 and 3, SmolLM3 and Granite 4 write."""

from collections.abc import Sequence

from kvferry.engine.text.formats.base import CallFormat, skip_closer
from kvferry.engine.text.formats.json_calls import call_grammar, read_call
from kvferry.engine.text.lark import Lark
from kvferry.engine.text.reader import Reader
from kvferry.engine.text.scanner import Steps
from kvferry.engine.text.tool_use import Tool

OPENER, CLOSER = "<tool_call>", "</tool_call>"


class Hermes(CallFormat):
    signs = (OPENER, r"""["']name\\*["']\s*:|\.function\s*\|\s*tojson""")
    openers = (OPENER,)
    markers = (CLOSER,)

    def read_calls(self, reader: Reader) -> Steps[None]:
        yield from read_call(reader)
        yield from skip_closer(reader, CLOSER)

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = rf'"\n" {call_grammar(lark, tools)} "\n" {lark.markup(CLOSER)}'
        return rf'{call} ("\n" {lark.markup(OPENER)} {call})*' if parallel else call
