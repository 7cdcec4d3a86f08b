"""Qwen's XML, as Qwen3-Coder and Qwen3.5 write it.

<tool_call>
<function=f>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

from collections.abc import Sequence

from kvferry.engine.text.formats.base import NAME, skip_closer
from kvferry.engine.text.formats.tagged import TaggedFormat
from kvferry.engine.text.lark import Lark, either, literal
from kvferry.engine.text.reader import Reader
from kvferry.engine.text.scanner import Steps
from kvferry.engine.text.tool_use import Tool

OPENER, CLOSER, FUNCTION = "<tool_call>", "</tool_call>", "<function="


class QwenXml(TaggedFormat):
    signs = (OPENER, FUNCTION, "<parameter=")
    openers = (OPENER,)
    key_opener, key_closer, value_closer, call_closer = "<parameter=", ">", "</parameter>", "</function>"
    markers = (CLOSER, FUNCTION, key_opener, value_closer, call_closer)
    padding = "\n"

    def read_calls(self, reader: Reader) -> Steps[None]:
        yield from reader.span()
        if (yield from reader.take(FUNCTION)):
            name = yield from reader.span(NAME)
            yield from reader.take(">")
            yield from self.read_arguments(reader, name)
            yield from skip_closer(reader, CLOSER)

    def open_value(self, reader: Reader) -> Steps[object]:
        return reader.take("\n")

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        functions = (literal(f"{tool.name}>\n") + f" {self.arguments_grammar(lark, tool)}" for tool in tools)
        ending = lark.markup(f"{self.call_closer}\n{CLOSER}")
        call = lark.rule(rf'"\n" {lark.markup(FUNCTION)} {either(functions)} {ending}')
        return rf'{call} ("\n" {lark.markup(OPENER)} {call})*' if parallel else call

    def member_grammar(self, lark: Lark, key: str, value: str) -> str:
        return rf'{lark.markup(self.key_opener)} {key} ">\n" {value} "\n"'
