"""Turns constraints into llguidance's Lark grammars, and those into matchers."""

import json
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvferry.engine.errors import InvalidRequest
from kvferry.engine.params import StructuredOutputsParams
from kvferry.engine.request import Limits, Request
from kvferry.engine.sampling.matcher import GrammarMatcher as GrammarMatcher
from kvferry.engine.sampling.matcher import ThinkingBudget, reason
from kvferry.engine.sampling.schemas import enforceable
from kvferry.engine.text.formats.base import Answer
from kvferry.engine.text.lark import Lark, Schema, Unenforceable, literal, regex
from kvferry.engine.text.parser import ReplyForm
from kvferry.engine.text.tool_use import ToolUse

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from kvferry.engine.loading.source import ModelSource

# Free whitespace would let a model pad for ever.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# It starts a line, which no literal can. llguidance knows no such directive, so the grammar never compiles.
REFUSAL = "\n%refused "
UNCONSTRAINED = "start: <[*]>*"  # for a request that only has a thinking budget
MAX_GBNF_RULES = 1000  # converting them takes quadratic time


def json_value(schema: Any, root: Schema | None = None) -> str:
    """A Lark item for a schema, or a part of `root`. If there is none, `Grammars.problem` will give the reason."""
    try:
        if root is None or root is schema:
            root = schema = json.loads(json.dumps(schema))  # a schema made in Python may hold tuples and shared parts
        return f"%json {json.dumps(enforceable(schema, root) | {'x-guidance': JSON_STYLE})}"
    except Unenforceable as error:
        cause = str(error)
    except RecursionError:
        cause = "it is nested too deeply, or is defined as itself"
    except (AttributeError, TypeError, ValueError) as error:
        cause = f"a keyword has the wrong kind of value ({str(error)[:200]})"
    return _refusal(cause)


def expression(constraint: StructuredOutputsParams) -> str:
    """The right side of a Lark rule."""
    if constraint.choice:
        return " | ".join(map(literal, constraint.choice))
    if constraint.regex is not None:
        return regex(constraint.regex)
    if constraint.grammar is not None:
        return _nested_grammar(constraint.grammar)
    return json_value({"type": "object"} if constraint.json_schema is None else constraint.json_schema)


def _nested_grammar(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    if grammar.count("::=") > MAX_GBNF_RULES:
        return _refusal(f"it has over {MAX_GBNF_RULES} rules of GBNF, and only Lark may have more")
    try:
        return f"%lark {{\n{any_to_lark(grammar)}\n}}"
    except Exception as error:  # it has no error type of its own
        return _refusal(f"it is neither Lark with a 'start' rule nor GBNF with a 'root' ({str(error)[:200]})")


def _refusal(cause: str) -> str:
    return f"{REFUSAL}{' '.join(cause.split())}\n"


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

    def of_reply(self, form: ReplyForm, use: ToolUse, constraint: StructuredOutputsParams | None) -> str:
        """The grammar of a reply to a conversation. It leaves thinking free."""
        lark = Lark(self.split, self._special, json_value)
        try:
            answer = Answer(lark.rule(expression(constraint)), constraint.is_json) if constraint else None
            return lark.grammar(form.format.reply_grammar(lark, use, form.constrained, form.thinking, answer))
        except Unenforceable as error:
            return _refusal(str(error))

    def split(self, text: str) -> list[int | str]:
        """The text's special tokens, and the texts between them."""
        vocabulary = self._vocabulary
        pieces: list[int | str] = []
        tokens = vocabulary.tokenize_str(text, parse_special=True)
        for token in filter(vocabulary.is_special_token, tokens):
            before, found, rest = text.partition(vocabulary.decode_str([token]))
            if found:  # or else it stands for a character that the vocabulary lacks
                pieces += [before, token]
                text = rest
        return [piece for piece in (*pieces, text) if piece != ""]

    @cached_property
    def _special(self) -> list[int]:
        vocabulary = self._vocabulary
        ends = set(vocabulary.eos_tokens)
        return [
            token for token in filter(vocabulary.is_special_token, range(vocabulary.vocab_size)) if token not in ends
        ]

    def problem(self, grammar: str) -> str | None:
        """This may crash or take minutes. `GrammarCheck` calls it safely."""
        if REFUSAL in grammar:
            return grammar.partition(REFUSAL)[2].partition("\n")[0]
        try:
            matcher = self._matcher(grammar)
        except UnicodeEncodeError:
            return "it has a lone surrogate"
        matcher.compute_bitmask()
        return reason(matcher) if matcher.is_error() else None

    def matchers(self, request: Request) -> dict[int, GrammarMatcher]:
        """For each choice, past the tokens that it already has."""
        assert request.grammar is not None
        thinking, vocabulary = request.thinking, self._vocabulary
        budget = ThinkingBudget(thinking, vocabulary) if thinking and thinking.budget is not None else None
        matcher = None if request.grammar == UNCONSTRAINED else self._matcher(request.grammar)
        start = GrammarMatcher(matcher, budget, vocabulary.vocab_size)
        matchers = {choice: start.copy() for choice in request.choices}
        for choice, tokens in request.choices.items():
            for token in tokens:
                matchers[choice].advance(token)
        return matchers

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
