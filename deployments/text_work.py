"""The text side of a request, for the Tokenizer and Detokenizer deployments and for `kvferry batch`."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kvferry.engine.errors import InvalidRequest
from kvferry.engine.models.source import ModelSource
from kvferry.engine.request import Limits
from kvferry.engine.sampling.constraints import StructuredOutputsParams
from kvferry.engine.sampling.grammar_check import GrammarCheck
from kvferry.engine.sampling.grammars import Grammars, expression
from kvferry.engine.text.tools import FORMATS, FormatName, Message, ToolUse, call_grammar

if TYPE_CHECKING:  # the ingress knows these classes, and has no use for transformers
    from kvferry.engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextSpec:
    source: ModelSource
    chat_template: str | None
    limits: Limits
    tool_format: FormatName


class TextWork:
    def __init__(self, spec: TextSpec, tokenizer: "Tokenizer") -> None:
        self._spec, self.tokenizer = spec, tokenizer

    def encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        context = self._spec.limits.max_model_len
        if (least := -(-(size := max(map(len, texts))) // self.tokenizer.longest_token)) > context:
            raise InvalidRequest(
                f"The maximum context length is {context} tokens, but this text of {size} characters "
                f"has at least {least}. Shorten it.",
                "prompt",
                "context_length_exceeded",
            )
        return [self.tokenizer.encode(text, add_special_tokens) for text in texts]

    def encode_chat(self, messages: list[Message], options: dict[str, Any]) -> list[int]:
        return self.encode([self.tokenizer.render(messages, **options)], add_special_tokens=False)[0]

    def decode(self, prompts: list[list[int]]) -> list[tuple[str, bytes]]:
        """Each one's text, and its first token's spelling."""
        return [(self.tokenizer.decode(ids), self.tokenizer.spelling(ids[0]) if ids else b"") for ids in prompts]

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
