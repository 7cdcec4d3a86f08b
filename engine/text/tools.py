"""How each family writes tool calls: and how to find them in a reply."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

FormatName = Literal["hermes", "llama3", "mistral"]
ReasoningName = Literal["think", "mistral", "gemma4", "harmony", "granite"]


class CallFormat(NamedTuple):
    opener: str
    arguments_key: str
    # Lark, over OPEN, CLOSE, `call` and MORE, which repeats what is before it if parallel calls are allowed.
    grammar: str
    closer: str = ""
    bare: bool = False  # a reply may begin with a call, with no opener

    @property
    def markers(self) -> list[str]:
        """The texts that the parser looks for. A tokenizer may have them as special tokens."""
        return [self.opener, self.closer or "[ARGS]"]


FORMATS: dict[FormatName, CallFormat] = {
    "hermes": CallFormat(
        "<tool_call>", "arguments", r'OPEN "\n" call "\n" CLOSE ("\n" OPEN "\n" call "\n" CLOSE)MORE', "</tool_call>"
    ),
    "llama3": CallFormat("<|python_tag|>", "parameters", 'call ("; " call)MORE', bare=True),
    "mistral": CallFormat("[TOOL_CALLS]", "arguments", 'OPEN " [" call (", " call)MORE "]"'),
}


class ToolUse(NamedTuple):
    """The calls that a reply is held to."""

    parameters: dict[str, dict[str, Any]]  # each function's schema
    required: bool
    parallel: bool


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


def format_of(template: str) -> FormatName:
    return "mistral" if "[TOOL_CALLS]" in template else "llama3" if "ipython" in template else "hermes"


class Nesting:
    """Follows the brackets of JSON text that comes in pieces."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._escaped = 0, False, False

    def closes(self, text: str) -> bool:
        """Whether an outermost bracket closes in this piece."""
        closed = False
        for character in text:
            if self._escaped or (self._in_string and character == "\\"):
                self._escaped = not self._escaped
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string and character in "{[]}":
                self._depth += 1 if character in "{[" else -1
                closed |= self._depth == 0
        return closed


class CallParser:
    """Parts one reply into content and calls. The result doesn't depend on where its text was cut.

    A call is given once it is whole. What looks like a call but isn't one stays in the content.
    """

    def __init__(self, kind: CallFormat, names: Sequence[str], hidden: Sequence[str] = ()) -> None:
        """`hidden` are the markers that are special tokens, and so never show in the content."""
        self._kind, self._names, self._hidden = kind, names, hidden
        self._open_call: Nesting | None = None
        self._rest = ""
        self._may_be_bare = kind.bare
        self._after_call = False
        self._opening = re.compile(rf"(?<!\s)\s*{re.escape(kind.opener)}\s*")

    def feed(self, text: str, last: bool = False) -> tuple[str, list[Call]]:
        self._rest += text
        content, calls = "", list[Call]()
        # Reading all that is held for each piece would take quadratic time.
        if not last and not (self._open_call.closes(text) if self._open_call else text.strip()):
            return content, calls
        while self._skip_separators(last):
            rest = self._rest
            bare = re.match(r"\s*(?=\{)", rest) if self._may_be_bare else None
            found = bare or self._opening.search(rest)
            end = found.start() if found else len(rest) if last else self._safe_end()
            content, self._rest = content + rest[:end], rest[end:]
            self._may_be_bare &= not end
            if not found:
                break
            if (whole := self._decode(rest, found.end())) is None:
                content, self._rest = (content + self._rest, "") if last else (content, self._rest)
                if not self._open_call:
                    self._open_call = Nesting()
                    self._open_call.closes(rest[found.end() :])
                break
            self._open_call = None
            made, self._rest = whole[0], rest[whole[1] :]
            content += "" if made else rest[end : whole[1]]
            calls += made
            self._after_call, self._may_be_bare = bool(made), bool(made) and self._kind.bare
        for marker in self._hidden:
            content = content.replace(marker, "")
        return content, calls

    def _skip_separators(self, last: bool) -> bool:
        """False if more text is needed to tell where they end."""
        closer = self._kind.closer
        if self._after_call:
            self._rest = re.sub(rf"^([\s;]|{re.escape(closer or ';')})*", "", self._rest)
            if closer.startswith(self._rest):
                self._rest = "" if last else self._rest
                return False
            self._after_call = False
        return True

    def _safe_end(self) -> int:
        """Up to what may yet become an opener, and the white space before it."""
        rest, opener = self._rest, self._kind.opener
        partial = next((size for size in range(len(opener) - 1, 0, -1) if rest.endswith(opener[:size])), 0)
        return len(rest[: len(rest) - partial].rstrip())

    def _decode(self, text: str, start: int) -> tuple[list[Call], int] | None:
        """The calls at `start` and where they end, or None if no whole JSON value is there."""
        named = re.compile(r"([\w.-]+)\[ARGS\]\s*").match(text, start)  # Mistral's newer way
        start = named.end() if named else start
        if not text.startswith(("{", "["), start):
            return None
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            return None
        values = [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
        if not all(isinstance(each, dict) and each.get("name") in self._names for each in values):
            return [], end
        given = [each.get("arguments", each.get("parameters", {})) for each in values]
        arguments = [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in given]
        return [Call(each["name"], written) for each, written in zip(values, arguments, strict=True)], end
