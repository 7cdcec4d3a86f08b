"""Parts a reply into text, reasoning and tool calls, the same however its text is cut into pieces."""

from collections.abc import Callable
from dataclasses import dataclass

from kvferry.engine.request import ThinkingSpan
from kvferry.engine.text.formats.base import CallFormat
from kvferry.engine.text.parts import Part
from kvferry.engine.text.reader import Reader
from kvferry.engine.text.tool_use import Tool


@dataclass(frozen=True)
class ReplyForm:
    """What to expect in the choices of one request."""

    format: CallFormat
    tools: tuple[Tool, ...] = ()  # a call of any other is text
    constrained: frozenset[str] = frozenset()  # the names of those whose schemas a grammar enforces
    thinking: ThinkingSpan | None = None
    hidden: tuple[str, ...] = ()  # special tokens that are in the text only for the parser to find


class ReplyParser:
    """One choice. Its work is linear in the length of the text."""

    def __init__(self, form: ReplyForm, call_id: Callable[[int], str] = str) -> None:
        self._reader = Reader(form.tools, form.constrained, form.thinking, form.hidden, call_id)
        self._steps = form.format.read_reply(self._reader)

    @property
    def has_called(self) -> bool:
        """It has made calls, and the last is whole."""
        return self._reader.calls > 0 and not self._reader.in_call

    def feed(self, text: str, last: bool = False) -> list[Part]:
        self._reader.add(text, last)
        next(self._steps, None)
        if last:
            self._reader.finish()
        return self._reader.new_parts()
