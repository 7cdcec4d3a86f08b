"""What a format reads a reply with: a scanner that also collects the parts which the format finds."""

from collections.abc import Callable, Container, Sequence

from kvferry.engine.request import ThinkingSpan
from kvferry.engine.text.json_text import copy_first_string
from kvferry.engine.text.parts import Arguments, CallStart, Part, Reasoning, Text
from kvferry.engine.text.scanner import Scanner, Sink, Steps
from kvferry.engine.text.tool_use import Tool

LONGEST_REWIND = 256  # characters; reading any more again could take quadratic time


class Reader(Scanner):
    """White space around reasoning and calls only sets them apart, and is dropped."""

    def __init__(
        self,
        tools: Sequence[Tool],
        constrained: Container[str],
        thinking: ThinkingSpan | None,
        hidden: tuple[str, ...],
        call_id: Callable[[int], str],
    ) -> None:
        super().__init__()
        self.tools, self.constrained, self.thinking = {tool.name: tool for tool in tools}, constrained, thinking
        self.calls, self.in_call = 0, False
        self._hidden, self._call_id = hidden, call_id
        self._parts: list[Part] = []
        self._kind: type[Text | Reasoning | Arguments] = Text
        self._pieces: list[str] = []  # of that kind, and not yet in a part
        self._space: list[str] = []  # held until it is known not to end its part
        self._trims = False  # leading white space is dropped
        self._custom: tuple[Scanner, Steps[None]] | None = None  # takes a custom tool's input out of its JSON

    def new_parts(self) -> list[Part]:
        self._flush()
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> None:
        self._end_custom()
        if self._kind is Text:
            self._pieces += self._space

    def prose(self, markers: tuple[str, ...], sink: Sink) -> Steps[str]:
        """As `until`, but leaves out the special tokens that were only kept for a format to find."""
        while True:
            found = yield from self.until((*markers, *self._hidden), sink)
            if not found or found in markers:
                return found

    def text(self, text: str) -> None:
        if self._kind is not Text:
            self._begin(Text, trims=self._kind is Arguments)
        if self.tools:
            self._add_trimmed(text)
        else:
            self._pieces.append(text)

    def reasoning(self, text: str) -> None:
        if self._kind is not Reasoning:
            self._begin(Reasoning, trims=True)
        self._add_trimmed(text)

    def start_call(self, name: str) -> Tool:
        tool = self.tools[name]
        self.unmark()
        self._begin(Arguments, trims=False)
        self._parts.append(CallStart(self.calls, self._call_id(self.calls), name, tool.custom))
        self.calls, self.in_call = self.calls + 1, True
        if tool.custom:
            scanner = Scanner()
            self._custom = scanner, copy_first_string(scanner, self._pieces.append)
        return tool

    def arguments(self, text: str) -> None:
        if self._custom:
            self._custom[0].add(text, last=False)
            next(self._custom[1], None)
        else:
            self._pieces.append(text)

    def end_call(self) -> None:
        """Its arguments are whole."""
        self.in_call = False

    def attempt(self, steps: Steps[object], opener: str = "") -> Steps[bool]:
        """Run steps that may start a call. If they don't, what they read is text after all, as is the opener."""
        before = self.calls
        self.mark()
        yield from steps
        if self.calls > before:
            return True
        read = self.unmark()
        if len(read) <= LONGEST_REWIND:
            self.rewind(read)
            read = ""
        text = opener + read
        for marker in self._hidden:
            text = text.replace(marker, "")
        self.text(text)
        return False

    def _add_trimmed(self, text: str) -> None:
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        if kept := text.rstrip():
            self._pieces += self._space
            self._pieces.append(kept)
            self._space.clear()
        if len(kept) < len(text):
            self._space.append(text[len(kept) :])

    def _begin(self, kind: type[Text | Reasoning | Arguments], trims: bool) -> None:
        self._end_custom()
        self._flush()
        self._space.clear()
        self._kind, self._trims = kind, trims

    def _end_custom(self) -> None:
        if self._custom:
            self._custom[0].add("", last=True)
            next(self._custom[1], None)
            self._custom = None

    def _flush(self) -> None:
        text = "".join(self._pieces)
        self._pieces.clear()
        if text:
            kind = self._kind
            self._parts.append(kind(text) if kind is Text or kind is Reasoning else Arguments(self.calls - 1, text))
