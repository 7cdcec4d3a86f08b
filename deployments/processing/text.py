"""The text side of a request: its template, token ids and grammar."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from kvferry.deployments.processing.model import UNKNOWN_FORMAT, ServedModel
from kvferry.deployments.processing.reply import Echo
from kvferry.deployments.processing.request import Conversation, InferenceRequest, Prompt
from kvferry.deployments.processing.thinking import ThinkingControl
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.heap import frozen_heap
from kvferry.engine.request import ThinkingSpan, context_overflow
from kvferry.engine.sampling.grammar_check import GrammarCheck
from kvferry.engine.sampling.grammars import UNCONSTRAINED, Grammars, expression
from kvferry.engine.text.detokenizer import IncrementalDecoder
from kvferry.engine.text.parser import ReplyForm
from kvferry.engine.text.tools import FORMATS

if TYPE_CHECKING:  # the ingress knows these classes, and has no use for transformers
    from kvferry.engine.text.tokenizer import Tokenizer

CHARACTERS_PER_TOKEN = 6  # more than prose or code has, so a text that fits is seldom tokenized twice
CUT_TOKENS = 256  # far more than a text's last word gains by being cut short


class Encoded(NamedTuple):
    prompts: list[list[int]]
    echoes: Sequence[Echo] = ()
    grammar: str | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    thinking: ThinkingSpan | None = None
    constrained: frozenset[str] = frozenset()  # the tools whose schemas the grammar enforces


class TextProcessor:
    """Any thread may use it."""

    def __init__(self, model: ServedModel, tokenizer: "Tokenizer") -> None:
        self._model, self._tokenizer = model, tokenizer
        self._thinking = ThinkingControl(model.reasoning_format, tokenizer.template)

    def encode(self, request: InferenceRequest) -> Encoded:
        given, thinking = request.prompts, None
        if conversation := request.conversation:
            text = self._render(conversation)
            given, thinking = [text], self._thinking.span(conversation, text, request.params.max_tokens)
        prompts = []
        for prompt in given:  # the first that is too long spares the rest
            prompts.append(self._ids(prompt, request))
            if not request.only_tokenize:
                request.check_fits(len(prompts[-1]), self._model.limits)
        echoes = [self._echo(*pair, request) for pair in zip(given, prompts, strict=True)] if request.echo else []
        grammar, constrained = self._grammar(request, thinking)
        return Encoded(
            prompts, echoes, grammar, self._tokenizer.bad_words(request.params.bad_words), thinking, constrained
        )

    def _render(self, conversation: Conversation) -> str:
        tools = [tool.for_template() for tool in conversation.tool_use.tools]
        if tools and self._model.tool_format is None:
            raise InvalidRequest(UNKNOWN_FORMAT, "tools")
        variables = {**self._thinking.variables(conversation.thinking), **conversation.variables}
        return self._tokenizer.render(conversation.messages, tools=tools, **variables)

    def _ids(self, prompt: Prompt, request: InferenceRequest) -> list[int]:
        tokenizer, embedding, context = self._tokenizer, self._model.embedding, self._model.limits.max_model_len
        if not isinstance(prompt, str):
            assert isinstance(prompt, list), "A conversation is a request's only prompt."
            return prompt
        kept = request.kept_tokens(context)
        is_cut = (kept and kept <= context) or (request.embed and tokenizer.truncation(embedding, context))
        if request.only_tokenize and len(prompt) <= context * tokenizer.longest_token:
            self._bound(prompt, max(context, self._model.settings.limits.max_json_values))
        elif not is_cut:
            self._bound(prompt, context)
        if request.embed:
            return tokenizer.encode_for_embedding(prompt, embedding, context, request.add_special_tokens, kept)
        if kept:  # the rest can't matter, and would take long to encode
            prompt = prompt[-2 * kept * tokenizer.longest_token :]
        return tokenizer.encode(prompt, request.add_special_tokens and not request.conversation)

    def _bound(self, text: str, most: int) -> None:
        """Refuse a text whose beginning has too many tokens, so that the rest costs nothing.

        Its length alone proves nothing, since a tokenizer may drop or merge any amount of white space.
        """
        length = CHARACTERS_PER_TOKEN * (most + CUT_TOKENS)
        while length < len(text):
            if len(self._tokenizer.encode(text[:length], add_special_tokens=False)) > most + CUT_TOKENS:
                excess = f"this text of {len(text)} characters has more than {most}. Shorten it."
                raise context_overflow(self._model.limits.max_model_len, excess)
            length *= 2

    def _echo(self, prompt: Prompt, ids: list[int], request: InferenceRequest) -> Echo:
        """Only a request for logprobs gets offsets."""
        tokenizer, limits = self._tokenizer, self._model.limits
        if (kept := request.kept_tokens(limits.max_model_len)) and len(ids) > kept:
            prompt = ids = ids[-kept:]
        if not 0 < len(ids) <= limits.max_model_len:
            return Echo("", b"", [])  # the request is about to be refused
        limits.check_ids(ids, "prompt")
        skip = request.params.skip_special_tokens or isinstance(prompt, str)
        if request.params.logprobs is None:
            return Echo(prompt if isinstance(prompt, str) else tokenizer.decode(ids, skip), b"", [])
        if isinstance(prompt, str) and (offsets := tokenizer.offsets(prompt, request.add_special_tokens)):
            return Echo(prompt, tokenizer.spelling(ids[0]), offsets)
        decoder, pieces, offsets = IncrementalDecoder(tokenizer, [], skip), [], []
        for token in ids:
            pieces.append(decoder.add(token))
            offsets.append(decoder.offset(token))
        return Echo("".join(pieces) + decoder.flush(), tokenizer.spelling(ids[0]), offsets)

    def _grammar(self, request: InferenceRequest, thinking: ThinkingSpan | None) -> tuple[str | None, frozenset[str]]:
        """It comes with the names of the tools whose schemas it enforces."""
        constraint, use = request.params.structured_outputs, request.tool_use
        if not request.is_constrained:
            return UNCONSTRAINED if thinking and thinking.budget is not None else None, frozenset()
        if constraint and not request.conversation:
            return self._check(f"start: {expression(constraint)}", request.constraint_field), frozenset()
        form = ReplyForm(FORMATS[self._model.tool_format or "hermes"], thinking=thinking)
        field = "tools" if use.callable else request.constraint_field

        def enforcing(names: frozenset[str]) -> tuple[str, frozenset[str]]:
            grammar = self._check.grammars.of_reply(replace(form, constrained=names), use, constraint)
            return self._check(grammar, field), names

        everything = frozenset(tool.name for tool in use.callable)
        promised = frozenset(tool.name for tool in use.callable if tool.strict or tool.custom)
        try:
            return enforcing(everything)
        except InvalidRequest:
            # An agent sends whatever schemas its tools have, and one that isn't strict needs no enforcing.
            if use.choice == "required" or promised == everything:
                raise
            return enforcing(promised)

    @cached_property
    def _check(self) -> GrammarCheck:
        return GrammarCheck(Grammars.of(self._model.source, self._model.limits))


@frozen_heap()
def load_tokenizer(model: ServedModel) -> "Tokenizer":
    """Load it with torch hidden from transformers, which halves the time and takes a third of the memory."""
    if hidden := "torch" not in sys.modules:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        from kvferry.engine.text.tokenizer import Tokenizer

        return Tokenizer(model.source, model.settings.chat_template)
    finally:
        if hidden:
            del sys.modules["torch"]
