"""The text side of a request: its template, token ids and grammar."""

import os
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from kvferry.deployments.processing.model import ServedModel
from kvferry.deployments.processing.reply import Echo
from kvferry.deployments.processing.request import Conversation, InferenceRequest, Prompt
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.sampling.grammar_check import GrammarCheck
from kvferry.engine.sampling.grammars import Grammars, call_grammar, expression
from kvferry.engine.text.detokenizer import IncrementalDecoder
from kvferry.engine.text.tools import FORMATS, ToolUse

if TYPE_CHECKING:  # the ingress knows these classes, and has no use for transformers
    from kvferry.engine.text.tokenizer import Tokenizer


class Encoded(NamedTuple):
    prompts: list[list[int]]
    echoes: Sequence[Echo] = ()
    grammar: str | None = None


class TextProcessor:
    """Any thread may use it."""

    def __init__(self, model: ServedModel, tokenizer: "Tokenizer") -> None:
        self._model, self._tokenizer = model, tokenizer

    def encode(self, request: InferenceRequest) -> Encoded:
        prompts = [self._ids(prompt, request) for prompt in request.prompts]
        pairs = zip(request.prompts, prompts, strict=True)
        echoes = [self._echo(prompt, ids, request) for prompt, ids in pairs] if request.echo else []
        return Encoded(prompts, echoes, self._grammar(request) if request.is_constrained else None)

    def _ids(self, prompt: Prompt, request: InferenceRequest) -> list[int]:
        tokenizer, embedding, context = self._tokenizer, self._model.embedding, self._model.limits.max_model_len
        if isinstance(prompt, list):
            return prompt
        is_chat = isinstance(prompt, Conversation)
        text = self._render(prompt) if isinstance(prompt, Conversation) else prompt
        # A text that can't fit is refused before time is spent on encoding it.
        least = -(-len(text) // tokenizer.longest_token)
        if least > context and not (request.embed and tokenizer.truncation(embedding, context)):
            raise InvalidRequest(
                f"The maximum context length is {context} tokens, but this text of {len(text)} characters "
                f"has at least {least}. Shorten it.",
                "prompt",
                "context_length_exceeded",
            )
        if request.embed:
            return tokenizer.encode_for_embedding(text, embedding, context, request.add_special_tokens)
        return tokenizer.encode(text, request.add_special_tokens and not is_chat)

    def _render(self, conversation: Conversation) -> str:
        tools = [tool.for_template() for tool in conversation.tool_use.tools]
        return self._tokenizer.render(conversation.messages, **{**conversation.variables, "tools": tools})

    def _echo(self, prompt: Prompt, ids: list[int], request: InferenceRequest) -> Echo:
        """Only a request for logprobs gets offsets."""
        tokenizer, limits = self._tokenizer, self._model.limits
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

    def _grammar(self, request: InferenceRequest) -> str:
        constraint, kind = request.params.structured_outputs, FORMATS[self._model.tool_format]
        reply = expression(constraint) if constraint else None
        use = request.tool_use
        held = ToolUse({tool.name: tool.schema for tool in use.callable}, use.choice == "required", use.parallel)
        calls = use.callable and call_grammar(held, kind, self._check.grammars.marker, reply)
        return self._check(calls or f"start: {reply}", request.constraint_field)

    @cached_property
    def _check(self) -> GrammarCheck:
        return GrammarCheck(Grammars.of(self._model.source, self._model.limits))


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
