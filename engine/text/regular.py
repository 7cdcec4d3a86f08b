"""Turns a custom tool's grammar into one regular expression.

Most formats write the input as a JSON string. llguidance can escape a regular expression for that, but not a grammar.
"""

import json
import re

from kvferry.engine.text.lark import Unenforceable

LONGEST = 1 << 17  # characters of the expression
DEPTHS = (16, 8, 4, 3, 2, 1)  # how often a rule may be inside itself; the first that fits is used
NOTHING = r"[^\s\S]"
STRING = r'"(?:[^"\\\n]|\\.)*"'
TOKEN = re.compile(
    rf"""(?P<skip>[ \t\r]+|(?://|\#).*|\n\s*(?=\|)|->\s*[\w-]+|^[?!]+|\.-?\d+(?=\s*:))
    |(?P<range>{STRING}\s*\.\.\s*{STRING})|(?P<string>{STRING}i?)|(?P<regex>/(?:[^/\\\n]|\\.)+/[imsux]*)
    |(?P<repeat>~\s*\d+(?:\s*\.\.\s*\d+)?|\{{\d*,?\d*\}})|(?P<name>[A-Za-z_][\w-]*)|(?P<import>%import.*)
    |(?P<mark>%ignore|[][()|*+?:\n])|(?P<other>.)""",
    re.VERBOSE | re.MULTILINE,
)
GROUPS = {"(": "(?:", "[": "(?:", ")": ")", "]": ")?"}
_FLOAT = r"(?:[0-9]+[eE][+-]?[0-9]+|(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)"
COMMON = {
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "CR": r"\r",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "DIGIT": "[0-9]",
    "ESCAPED_STRING": STRING,
    "FLOAT": _FLOAT,
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "LCASE_LETTER": "[a-z]",
    "LETTER": "[A-Za-z]",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "SIGNED_INT": "[+-]?[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "UCASE_LETTER": "[A-Z]",
    "WORD": "[A-Za-z]+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
}

Token = tuple[str, str]  # its kind and its text


class _TooLong(Exception):
    pass


def as_regex(syntax: str | None, grammar: str) -> str:
    """It has no anchors, and is meant to match a whole text."""
    if syntax != "lark":
        return re.sub(r"^\^|(?<!\\)\$\Z", "", grammar)
    rules = _read_rules(grammar)
    for depth in DEPTHS:
        try:
            return _Expander(rules, depth).expand("start")
        except (_TooLong, RecursionError):
            continue
    raise Unenforceable("a tool's grammar is too large")


def _read_rules(grammar: str) -> dict[str, list[Token]]:
    rules: dict[str, list[Token]] = {}
    line: list[Token] = []
    for found in TOKEN.finditer(grammar + "\n"):
        kind, text = found.lastgroup or "", found[0]
        if kind == "other":
            raise Unenforceable(f"a tool's grammar can't be read from {grammar[found.start() :][:40]!r} on")
        if kind == "import":
            rules |= _imported(text)
        elif kind != "skip" and text != "\n":
            line.append((kind, text))
        elif text == "\n" and line:
            if line[0][1] == "%ignore":
                rules["%ignore"] = [*rules["%ignore"], ("mark", "|"), *line[1:]] if "%ignore" in rules else line[1:]
            elif line[1:2] == [("mark", ":")]:
                rules[line[0][1]] = line[2:]
            else:
                raise Unenforceable(f"a tool's grammar has a line that is no rule, at {line[0][1][:40]!r}")
            line = []
    return rules


def _imported(statement: str) -> dict[str, list[Token]]:
    source, _, alias = re.split("//|#", statement)[0].partition("->")
    _, *names = re.findall(r"\w+", source)
    if names[:1] != ["common"] or not COMMON.keys() >= set(names[1:]):
        raise Unenforceable(f"a tool's grammar has {statement[:60]!r}, and only Lark's common terminals are known")
    return {alias.strip() or name: [("regex", f"/{COMMON[name]}/")] for name in names[1:]}


class _Expander:
    def __init__(self, rules: dict[str, list[Token]], depth: int) -> None:
        self._rules, self._depth = rules, depth
        self._open: list[str] = []
        self._room = LONGEST
        self._ignored = ""
        self._ignored = f"{self.expand('%ignore')}*" if "%ignore" in rules else ""

    def expand(self, name: str) -> str:
        if name not in self._rules:
            raise Unenforceable(f"a tool's grammar doesn't define '{name[:100]}'")
        if self._open.count(name) >= self._depth:
            return NOTHING
        self._open.append(name)
        pieces = [self._piece(kind, text, in_rule=not name.isupper()) for kind, text in self._rules[name]]
        self._open.pop()
        return f"(?:{''.join(pieces)})"

    def _piece(self, kind: str, text: str, in_rule: bool) -> str:
        self._room -= len(text) + 4 + len(self._ignored)
        if self._room < 0:
            raise _TooLong
        if kind == "mark":
            return GROUPS.get(text, text)
        if kind == "repeat":
            bounds = text.strip("~{} ").replace(" ", "").replace("..", ",")
            return f"{{0{bounds}}}" if bounds.startswith(",") else f"{{{bounds}}}"
        piece = self.expand(text) if kind == "name" else _terminal(kind, text)
        is_terminal = kind != "name" or text.isupper()
        return f"(?:{piece}{self._ignored})" if in_rule and is_terminal and self._ignored else piece


def _terminal(kind: str, text: str) -> str:
    if kind == "regex":
        pattern, _, flags = text[1:].rpartition("/")
        return f"(?{flags}:{pattern})"
    texts = [_escaped(string) for string in re.findall(STRING, text)]
    if kind == "range":
        return f"[{'-'.join(texts)}]"
    return f"(?{'i' * text.endswith('i')}:{texts[0]})"


def _escaped(string: str) -> str:
    try:
        text = json.loads(re.sub(r"(\\\\)|\\x", lambda found: found[1] or r"\u00", string), strict=False)
    except ValueError:
        raise Unenforceable(f"a tool's grammar has a string with an unknown escape, {string[:40]}") from None
    return re.sub(r"[\x00-\x1f\\.+*?()|[\]{}^$#&~-]", lambda found: f"\\x{ord(found[0]):02x}", text)
