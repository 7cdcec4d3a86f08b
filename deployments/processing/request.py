"""What a client asks for, whichever protocol it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import ValidationError

from kvferry.engine.errors import InvalidRequest, explain
from kvferry.engine.params import SamplingParams
from kvferry.engine.text.messages import Message
from kvferry.engine.text.tools import ToolUse

MessageRole = Literal["system", "developer", "user", "assistant", "tool", "function"]
USUAL_MAX_TOKENS: int = SamplingParams.model_fields["max_tokens"].default


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template, such as `tools`


Prompt = str | list[int] | Conversation


@dataclass(frozen=True)
class InferenceRequest:
    """It becomes one engine `Request` for each prompt."""

    prompts: Sequence[Prompt]
    params: SamplingParams = field(default_factory=lambda: SamplingParams(max_tokens=0))
    model: str | None = None
    add_special_tokens: bool = True  # to a plain text
    cache_salt: str | None = None
    echo: bool = False  # each prompt leads its reply
    embed: bool = False
    tool_names: Sequence[str] = ()  # the reply is searched for calls of these
    tool_use: ToolUse | None = None  # and may be held to them
    constraint_field: str = "structured_outputs"  # what an error calls the constraint

    @property
    def is_constrained(self) -> bool:
        return bool(self.params.structured_outputs or self.tool_use)

    @property
    def needs_tokenizer(self) -> bool:
        return self.echo or self.is_constrained or not all(isinstance(prompt, list) for prompt in self.prompts)


def sampling_params(given: Mapping[str, Any], chat: bool) -> SamplingParams:
    """Check a client's fields. A reply to a conversation may run to the end of the context."""
    if "max_tokens" not in given and (chat or given.get("min_tokens", 0) > USUAL_MAX_TOKENS):
        given = {**given, "max_tokens": None if chat else given["min_tokens"]}
    try:
        return SamplingParams(**given)
    except ValidationError as error:
        problems = error.errors()
        raise InvalidRequest(explain(problems), next(map(str, problems[0]["loc"]), "min_tokens")) from None
