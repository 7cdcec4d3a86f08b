"""`<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`. GLM 4.5 puts each tag on a new line."""

from collections.abc import Sequence

from kvferry.engine.text.formats.base import NAME
from kvferry.engine.text.formats.tagged import TaggedFormat
from kvferry.engine.text.lark import Lark, either, literal
from kvferry.engine.text.reader import Reader
from kvferry.engine.text.scanner import Steps
from kvferry.engine.text.tool_use import Tool

OPENER, VALUE_OPENER = "<tool_call>", "<arg_value>"


class Glm(TaggedFormat):
    signs = (OPENER, "<arg_key>")
    openers = (OPENER,)
    key_opener, key_closer, value_closer, call_closer = "<arg_key>", "</arg_key>", "</arg_value>", "</tool_call>"
    markers = (key_opener, key_closer, VALUE_OPENER, value_closer, call_closer)
    ends = ("<|observation|>",)

    def read_calls(self, reader: Reader) -> Steps[None]:
        yield from reader.span()
        name = yield from reader.span(NAME)
        yield from self.read_arguments(reader, name)

    def open_value(self, reader: Reader) -> Steps[object]:
        return reader.until((VALUE_OPENER,), len)

    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        functions = (rf'{literal(tool.name)} "\n"? {self.arguments_grammar(lark, tool)}' for tool in tools)
        call = lark.rule(f"{either(functions)} {lark.markup(self.call_closer)}")
        return rf'{call} ("\n"? {lark.markup(OPENER)} {call})*' if parallel else call

    def member_grammar(self, lark: Lark, key: str, value: str) -> str:
        tagged_key = f"{lark.markup(self.key_opener)} {key} {lark.markup(self.key_closer)}"
        return rf'{tagged_key} "\n"? {lark.markup(VALUE_OPENER)} {value} "\n"?'
