"""The usual shape of a reply: thinking, then text, with calls that begin at a marker."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from kvferry.engine.request import ThinkingSpan
from kvferry.engine.text.json_text import quoted
from kvferry.engine.text.lark import ANY_TEXT, Lark, either, literal
from kvferry.engine.text.reader import Reader
from kvferry.engine.text.scanner import Steps
from kvferry.engine.text.tool_use import Tool, ToolUse

NAME = re.compile(r"[\w.-]*")


class Answer(NamedTuple):
    """A constraint on a reply that calls no tool."""

    item: str
    is_json: bool  # so it can't begin with white space


class CallFormat(ABC):
    signs: tuple[str, ...]  # regular expressions that are all found in a template of this format
    openers: tuple[str, ...]
    markers: tuple[str, ...] = ()  # the other texts that it looks for, which may be special tokens
    ends: tuple[str, ...] = ()  # special tokens with which the model waits for its calls' results
    bare: str = ""  # a regular expression for how calls may begin a reply with no opener
    has_tool_role: bool = False  # even in a template that writes no calls

    def is_in(self, template: str) -> bool:
        return all(re.search(sign, template) for sign in self.signs)

    @abstractmethod
    def read_calls(self, reader: Reader) -> Steps[None]:
        """Read what follows an opener. Start no call unless it is one."""

    @abstractmethod
    def calls_grammar(self, lark: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """The item for all that follows the first opener."""

    def write_calls(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Earlier calls as text, for a template that writes none. Any model can follow the Hermes format."""
        return "\n".join(f"<tool_call>\n{quoted(function)}\n</tool_call>" for function in functions)

    def read_reply(self, reader: Reader) -> Steps[None]:
        thinking = reader.thinking
        markers = self.openers if reader.tools else ()
        if thinking:
            markers += (thinking.opener,) if thinking.anywhere else ()
            if thinking.start == "inside" or (thinking.start == "before" and (yield from _opens(reader, thinking))):
                yield from _read_thinking(reader, thinking)
        if self.bare and reader.tools:
            yield from reader.attempt(self.read_calls(reader))
        while found := (yield from reader.prose(markers, reader.text)):
            if thinking and found == thinking.opener:
                yield from _read_thinking(reader, thinking)
            else:
                yield from reader.attempt(self.read_calls(reader), found)

    def reply_grammar(
        self,
        lark: Lark,
        use: ToolUse,
        constrained: Container[str],
        thinking: ThinkingSpan | None,
        answer: Answer | None,
    ) -> str:
        """The item for a whole reply. The arguments of the tools that aren't `constrained` may be any object."""
        answers = []
        if tools := for_grammar(use, constrained):
            calls = lark.rule(self.calls_grammar(lark, tools, use.parallel))
            if self.bare:
                answers.append(calls)
            if use.choice == "required" or answer:
                answers.append(f"{either(map(lark.markup, self.openers))} {calls}")
            else:
                not_bare = f" & ~/{self.bare}{ANY_TEXT}/" if self.bare else ""
                text = lark.text(f"/{ANY_TEXT}/{not_bare}", without=self.openers)
                answers += [text, f"{either(lark.through(text, opener) for opener in self.openers)} {calls}"]
        if answer and use.choice != "required":
            answers.append(answer.item)
        return f"{_thinking_grammar(lark, thinking, answer)} {either(answers)}"


def for_grammar(use: ToolUse, constrained: Container[str]) -> list[Tool]:
    return [
        tool if tool.name in constrained else Tool(tool.name, parameters={"type": "object"}) for tool in use.callable
    ]


def skip_closer(reader: Reader, closer: str) -> Steps[None]:
    """After a call. The reply may end within the closer, or the model may leave it out."""
    yield from reader.span()
    found = yield from reader.characters(len(closer))
    if not closer.startswith(found):
        reader.unread(found)


def _opens(reader: Reader, thinking: ThinkingSpan) -> Steps[bool]:
    space = yield from reader.span()
    if (yield from reader.take(thinking.opener)):
        return True
    reader.text(space)
    return False


def _read_thinking(reader: Reader, thinking: ThinkingSpan) -> Steps[None]:
    yield from reader.prose((thinking.closer,), reader.reasoning)
    for _ in thinking.gap:
        yield from reader.take("\n", " ")


def _thinking_grammar(lark: Lark, thinking: ThinkingSpan | None, answer: Answer | None) -> str:
    if not thinking or thinking.start == "after":
        return ""
    thought = lark.anything_through(thinking.closer)
    # The gap is dropped. Only a whole one can be told from white space that a constraint asks for.
    if thinking.gap and answer and not answer.is_json:
        thought += f" {literal(thinking.gap)}"
    elif thinking.gap:
        thought += rf" /[\n ]{{0,{len(thinking.gap)}}}/"
    if thinking.start == "inside":
        return thought
    opener = lark.through(lark.text(r"/\n?/"), thinking.opener)
    return f"({opener} {thought})?"
