"""Turns constraints into llguidance's Lark grammars, and follows a reply through one."""

import json
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from kvferry.engine.errors import InvalidRequest
from kvferry.engine.params import StructuredOutputsParams
from kvferry.engine.request import Limits, Request
from kvferry.engine.sampling.schemas import Unenforceable, enforceable
from kvferry.engine.text.tools import CallFormat, ToolUse

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from kvferry.engine.loading.source import ModelSource

# Free whitespace would let a model pad for ever.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# It starts a line, which no literal can. llguidance knows no such directive, so the grammar never compiles.
REFUSAL = "\n%refused "


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_value(schema: dict[str, Any]) -> str:
    """A Lark item for the schema. If there is none, it is an item for which `Grammars.problem` gives the reason."""
    try:
        plain = json.loads(json.dumps(schema))  # a schema made in Python may hold tuples and shared parts
        return f"%json {json.dumps(enforceable(plain) | {'x-guidance': JSON_STYLE})}"
    except Unenforceable as error:
        reason = str(error)
    except RecursionError:
        reason = "it is nested too deeply, or is defined as itself"
    except (AttributeError, TypeError, ValueError) as error:
        reason = f"a keyword has the wrong kind of value ({str(error)[:200]})"
    return f"{REFUSAL}{reason}\n"


def expression(constraint: StructuredOutputsParams) -> str:
    """The right side of a Lark rule."""
    from llguidance import regex_to_lark

    if constraint.choice:
        return " | ".join(map(literal, constraint.choice))
    if constraint.regex is not None:
        return f"/{regex_to_lark(constraint.regex)}/" if constraint.regex else '""'
    return json_value({"type": "object"} if constraint.json_schema is None else constraint.json_schema)


def call_grammar(use: ToolUse, kind: CallFormat, marker: Callable[[str], str], otherwise: str | None) -> str:
    """Where calls are optional, the reply may instead match `otherwise`, or be any text with no call."""
    calls = re.sub(r"\([^()]*\)MORE", lambda more: more[0].replace("MORE", "*") if use.parallel else "", kind.grammar)
    for name, text in (("OPEN", kind.opener), ("CLOSE", kind.closer)):
        calls = calls.replace(name, marker(text)) if name in calls else calls
    rules = ["start: calls" if use.required else "start: calls | other", f"calls: {calls}"]
    rules.append("call: " + " | ".join(f"call{number}" for number in range(len(use.parameters))))
    for number, (name, schema) in enumerate(use.parameters.items()):
        head = f'{{"name": {json.dumps(name)}, "{kind.arguments_key}": '
        rules += [f'call{number}: {literal(head)} arguments{number} "}}"', f"arguments{number}: {json_value(schema)}"]
    if not use.required:
        anything = r"/[^{\s](?s:.*)/" if kind.bare else "/(?s:.+)/"
        rules += [f"other: {otherwise or 'TEXT'}", f"TEXT: {anything} & ~(/(?s:.*)/ {literal(kind.opener)} /(?s:.*)/)"]
    return "\n".join(rules)


class GrammarMatcher:
    """One choice's place in its grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    @property
    def is_over(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def error(self) -> str | None:
        if not self._matcher.is_error():
            return None
        return f"The constraint can't be followed any further: {_reason(self._matcher)}. Simplify it."

    def allowed(self, banned: Iterable[int]) -> bytes:
        """A bit for each token. A ban that would leave none is lifted."""
        mask = self._matcher.compute_bitmask()
        fewer = bytearray(mask)
        for token in banned:
            fewer[token // 8] &= ~(1 << token % 8)
        return bytes(fewer) if fewer.strip(b"\0") else mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy())


class Grammars:
    """A model's vocabulary as llguidance needs it. Making it takes about a second. Any thread may use it."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: list[int]) -> None:
        from llguidance import LLParserLimits

        self.arguments, self._limits = (tokenizer_json, vocab_size, eos_ids), LLParserLimits(verbose_errors=False)
        try:
            self._vocabulary = _vocabulary(tokenizer_json, vocab_size, eos_ids)
        except ValueError as error:
            raise InvalidRequest(f"This model's tokenizer can't be used for structured output: {error}") from None

    @classmethod
    def of(cls, source: "ModelSource", limits: Limits) -> "Grammars":
        return cls(_tokenizer_json(source), limits.vocab_size, limits.end_tokens)

    def marker(self, text: str) -> str:
        """A Lark item for text that may be one special token, which no literal matches."""
        token, *more = self._vocabulary.tokenize_str(text, parse_special=True)
        return f"<[{token}]>" if not more and self._vocabulary.is_special_token(token) else literal(text)

    def problem(self, grammar: str) -> str | None:
        """This may crash or take minutes. `GrammarCheck` calls it safely."""
        if REFUSAL in grammar:
            return grammar.partition(REFUSAL)[2].partition("\n")[0]
        try:
            matcher = self._matcher(grammar)
        except UnicodeEncodeError:
            return "it has a lone surrogate"
        matcher.compute_bitmask()
        return _reason(matcher) if matcher.is_error() else None

    def matchers(self, request: Request) -> dict[int, GrammarMatcher]:
        """For each choice, past the tokens that it already has."""
        assert request.grammar is not None
        start = self._matcher(request.grammar)
        matchers = {choice: start.deep_copy() for choice in request.choices}
        for choice, tokens in request.choices.items():
            if tokens:
                matchers[choice].consume_tokens(tokens)
        return {choice: GrammarMatcher(matcher) for choice, matcher in matchers.items()}

    def _matcher(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=self._limits)


def _vocabulary(tokenizer_json: str, vocab_size: int, eos_ids: list[int]) -> "LLTokenizer":
    from llguidance import LLTokenizer

    try:
        return LLTokenizer(tokenizer_json, n_vocab=vocab_size, eos_token=eos_ids or None)
    except ValueError:  # cutting a large tokenizer takes a second, and few need it
        return LLTokenizer(_cut(tokenizer_json, vocab_size), n_vocab=vocab_size, eos_token=eos_ids or None)


def _cut(tokenizer_json: str, vocab_size: int) -> str:
    """The tokenizer without the tokens that the model's embedding has no row for."""
    tokenizer = json.loads(tokenizer_json)
    tokenizer["added_tokens"] = [token for token in tokenizer.get("added_tokens", []) if token["id"] < vocab_size]
    model = tokenizer.get("model", {})
    if isinstance(model.get("vocab"), list):  # a unigram model's ids are places in the list
        del model["vocab"][vocab_size:]
    elif "vocab" in model:
        kept = model["vocab"] = {piece: token for piece, token in model["vocab"].items() if token < vocab_size}
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", []))
        model["merges"] = [pair for pair in pairs if kept.keys() >= {*pair, "".join(pair)}]
    return json.dumps(tokenizer)


def _tokenizer_json(source: "ModelSource") -> str:
    """From the file where there is one: an engine replica need not import transformers."""
    if (path := source.folder() / "tokenizer.json").exists():
        return path.read_text(encoding="utf-8")
    from kvferry.engine.text.tokenizer import Tokenizer

    return Tokenizer(source).as_json()


def _reason(matcher: "LLMatcher") -> str:
    """Without the lines that quote our grammar."""
    lines = (
        line.strip()
        for line in matcher.get_error().splitlines()
        if " | " not in line[:9] and "<non-verbose" not in line
    )
    reason = re.sub(r"^at \d+\(\d+\): ", "", " ".join(filter(None, lines))).rstrip(".")
    return reason if len(reason) <= 300 else f"{reason[:150]} ... {reason[-150:]}"
