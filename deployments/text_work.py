"""The text side of a request, for the Tokenizer and Detokenizer deployments and for `kvferry batch`."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from kvferry.engine.errors import InvalidRequest
from kvferry.engine.models.embedding import EmbeddingConfig
from kvferry.engine.models.source import ModelSource
from kvferry.engine.request import Limits
from kvferry.engine.sampling.constraints import StructuredOutputsParams
from kvferry.engine.sampling.grammar_check import GrammarCheck
from kvferry.engine.sampling.grammars import Grammars, expression
from kvferry.engine.text.detokenizer import IncrementalDecoder
from kvferry.engine.text.messages import Message
from kvferry.engine.text.tools import FORMATS, FormatName, ToolUse, call_grammar

if TYPE_CHECKING:  # the ingress knows these classes, and has no use for transformers
    from kvferry.engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextSpec:
    source: ModelSource
    chat_template: str | None
    limits: Limits
    embedding: EmbeddingConfig
    tool_format: FormatName


class Echo(NamedTuple):
    """A prompt as it leads its reply."""

    text: str
    first_token: bytes
    offsets: list[int]  # where each token starts in the text


class TextWork:
    def __init__(self, spec: TextSpec, tokenizer: "Tokenizer") -> None:
        self._spec, self.tokenizer = spec, tokenizer

    def encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        self._check_length(texts)
        return [self.tokenizer.encode(text, add_special_tokens) for text in texts]

    def encode_for_embedding(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        config, context = self._spec.embedding, self._spec.limits.max_model_len
        if not self.tokenizer.truncation(config, context):
            self._check_length(texts)
        return [self.tokenizer.encode_for_embedding(text, config, context, add_special_tokens) for text in texts]

    def _check_length(self, texts: list[str]) -> None:
        """Refuse a text that can't fit, before time is spent on encoding it."""
        context = self._spec.limits.max_model_len
        if (least := -(-(size := max(map(len, texts))) // self.tokenizer.longest_token)) > context:
            raise InvalidRequest(
                f"The maximum context length is {context} tokens, but this text of {size} characters "
                f"has at least {least}. Shorten it.",
                "prompt",
                "context_length_exceeded",
            )

    def encode_chat(self, messages: list[Message], options: dict[str, Any]) -> list[int]:
        return self.encode([self.tokenizer.render(messages, **options)], add_special_tokens=False)[0]

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def echo(self, prompts: list[Any], add_special_tokens: bool, skip_special_tokens: bool, scored: bool) -> list[Echo]:
        """Each prompt is a text or token ids. Only `scored` ones get offsets."""
        return [self._echo(prompt, add_special_tokens, skip_special_tokens, scored) for prompt in prompts]

    def _echo(self, prompt: str | list[int], add_special_tokens: bool, skip_special_tokens: bool, scored: bool) -> Echo:
        tokenizer, is_text = self.tokenizer, isinstance(prompt, str)
        if not scored:
            return Echo(prompt if isinstance(prompt, str) else tokenizer.decode(prompt, skip_special_tokens), b"", [])
        ids = tokenizer.encode(prompt, add_special_tokens) if isinstance(prompt, str) else prompt
        first = tokenizer.spelling(ids[0])
        if isinstance(prompt, str) and (offsets := tokenizer.offsets(prompt, add_special_tokens)):
            return Echo(prompt, first, offsets)
        decoder, pieces, offsets = IncrementalDecoder(tokenizer, [], skip_special_tokens or is_text), [], []
        for token in ids:
            pieces.append(decoder.add(token))
            offsets.append(decoder.offset(token))
        return Echo("".join(pieces) + decoder.flush(), first, offsets)

    def grammar(self, constraint: StructuredOutputsParams | None, tools: ToolUse | None, param: str) -> str:
        reply = expression(constraint) if constraint else None
        if tools is None:
            return self._check(f"start: {reply}", param)
        return self._check(call_grammar(tools, FORMATS[self._spec.tool_format], self._grammars.marker, reply), param)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars.of(self._spec.source, self._spec.limits)

    @cached_property
    def _check(self) -> GrammarCheck:
        return GrammarCheck(self._grammars)
