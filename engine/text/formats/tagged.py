"""Arguments as tags around each key and value, which Qwen's XML and GLM's format share. They are streamed as JSON."""

from abc import abstractmethod

from kvferry.engine.text.formats.base import CallFormat
from kvferry.engine.text.formats.parameters import Parameter, listed_members, members_grammar
from kvferry.engine.text.json_text import CONSTANTS, copy_value, escaped, is_json, quoted, scalar
from kvferry.engine.text.lark import ANY_TEXT, Lark, literal
from kvferry.engine.text.reader import Reader
from kvferry.engine.text.scanner import Sink, Steps
from kvferry.engine.text.tool_use import Tool

LONGEST_SCALAR = 400  # characters; a longer value is a string, unless it begins with a bracket
TYPE_OF_BRACKET = {"[": "array", "{": "object"}


class TaggedFormat(CallFormat):
    key_opener: str
    key_closer: str
    value_closer: str
    call_closer: str
    padding = ""  # on both sides of a value

    @abstractmethod
    def open_value(self, reader: Reader) -> Steps[object]:
        """Read what is between a key's closer and the value."""

    @abstractmethod
    def member_grammar(self, lark: Lark, key: str, value: str) -> str:
        """The key is a terminal, and the value's item includes its closer."""

    def read_arguments(self, reader: Reader, name: str) -> Steps[None]:
        """Start a call if its arguments, or its end, come next."""
        yield from reader.span()
        if name not in reader.tools or not (yield from reader.peek(self.key_opener, self.call_closer)):
            return
        arguments = Parameter.of(reader.start_call(name))
        is_constrained = name in reader.constrained and not arguments.is_any_object
        reader.arguments("{")
        separator = ""
        while (found := (yield from reader.until((self.key_opener, self.call_closer), len))) == self.key_opener:
            pieces: list[str] = []
            if not (yield from reader.until((self.key_closer,), pieces.append)):
                return
            key = "".join(pieces).strip()
            reader.arguments(f"{separator}{quoted(key)}: ")
            separator = ", "
            yield from self.open_value(reader)
            yield from self._read_value(reader, arguments.member(key), is_constrained)
        if found:
            reader.arguments("}")
            reader.end_call()

    def _read_value(self, reader: Reader, parameter: Parameter, is_constrained: bool) -> Steps[None]:
        is_quoted = is_constrained and not parameter.is_bare
        if is_quoted or "string" not in parameter.types:
            yield from reader.span()
            if (yield from reader.peek("{", "[", '"')):
                yield from copy_value(reader, reader.arguments)
                yield from reader.until((self.value_closer,), len)
                return
        value = _BareValue(parameter.types, reader.arguments)
        if (yield from self._copy_bare(reader, value.add)):
            value.end()
        else:
            value.release()

    def _copy_bare(self, reader: Reader, sink: Sink) -> Steps[bool]:
        """A closer that no tag follows is part of the value. False if the reply ends first."""
        while found := (yield from reader.until((self.padding + self.value_closer, self.value_closer), sink)):
            space = yield from reader.span()
            following = yield from reader.characters(1)
            reader.unread(following)
            if not following or (yield from reader.peek(self.key_opener, self.call_closer)):
                return True
            sink(found + space)
        return False

    def arguments_grammar(self, lark: Lark, tool: Tool) -> str:
        closer = self.padding + self.value_closer

        def bare(terminal: str) -> str:
            return lark.through(lark.text(terminal, without=[self.value_closer]), closer)

        def value(parameter: Parameter) -> str:
            if parameter.is_bare:
                return bare(parameter.bare_terminal() + ' | "null"' * ("null" in parameter.types))
            return f"{lark.json(parameter.schema, parameter.root)} {lark.markup(closer)}"

        if (members := listed_members(tool)) is None:
            return f"({self.member_grammar(lark, '/[A-Za-z0-9_.$-]+/', bare(f'/{ANY_TEXT}/'))})*"
        items = [
            (self.member_grammar(lark, literal(key), value(parameter)), is_required)
            for key, (parameter, is_required) in members.items()
        ]
        return members_grammar(lark, items)


class _BareValue:
    """Writes bare text as JSON. It is held only for as long as it may be something other than a string."""

    def __init__(self, types: frozenset[str], sink: Sink) -> None:
        self._types, self._sink = types, sink
        self._held: list[str] | None = []
        self._length = 0
        if types == {"string"}:
            self.release()

    def add(self, text: str) -> None:
        if self._held is None:
            self._sink(escaped(text))
            return
        self._held.append(text)
        self._length += len(text)
        if self._length > LONGEST_SCALAR and TYPE_OF_BRACKET.get(self._held[0][0]) not in self._types:
            self.release()

    def release(self) -> None:
        """It is a string."""
        if self._held is not None:
            self._sink('"' + escaped("".join(self._held)))
            self._held = None

    def end(self) -> None:
        if self._held and (written := self._other_than_string("".join(self._held))):
            self._sink(written)
        else:
            self.release()
            self._sink('"')

    def _other_than_string(self, text: str) -> str | None:
        if TYPE_OF_BRACKET.get(text[0]) in self._types:
            return text if is_json(text) else None
        word = text.strip()
        kind = {"null": "null", None: "number"}.get(CONSTANTS.get(word), "boolean")
        return scalar(word) if kind in self._types or "string" not in self._types else None
