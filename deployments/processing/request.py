"""What a client asks for, whichever protocol it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import ValidationError

from kvferry.engine.errors import InvalidRequest, explain
from kvferry.engine.params import SamplingParams
from kvferry.engine.text.messages import Message
from kvferry.engine.text.tool_use import ToolUse

MessageRole = Literal["system", "developer", "user", "assistant", "tool", "function"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
USUAL_MAX_TOKENS: int = SamplingParams.model_fields["max_tokens"].default


@dataclass(frozen=True)
class Thinking:
    """What is left as None is up to the model's template. A model that can't think ignores all three."""

    enabled: bool | None = None
    effort: Effort | None = None  # "none" turns thinking off, and the others turn it on
    budget: int | None = None  # the most tokens that a choice may think for


@dataclass(frozen=True)
class Conversation:
    """Messages are in the form of OpenAI's chat API. An assistant's may also have `reasoning`, a string."""

    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    tool_use: ToolUse = field(default_factory=ToolUse)
    thinking: Thinking = Thinking()


Prompt = str | list[int] | Conversation


@dataclass(frozen=True)
class InferenceRequest:
    """It becomes one engine `Request` for each prompt. A conversation is always the only prompt."""

    prompts: Sequence[Prompt]
    params: SamplingParams = field(default_factory=lambda: SamplingParams(max_tokens=0))
    model: str | None = None
    add_special_tokens: bool = True  # to a plain text
    cache_salt: str | None = None
    echo: bool = False  # each prompt leads its reply
    embed: bool = False
    constraint_field: str = "structured_outputs"  # what an error calls the constraint
    name: str | None = None  # the reply's, from which its ids derive; random by default
    priority: int = 0  # lower goes first
    truncate_prompt_tokens: int | None = None  # keeps this many of a prompt's last tokens; -1 keeps all that fit

    @property
    def conversation(self) -> Conversation | None:
        return next((prompt for prompt in self.prompts[:1] if isinstance(prompt, Conversation)), None)

    @property
    def tool_use(self) -> ToolUse:
        return self.conversation.tool_use if self.conversation else ToolUse()

    @property
    def is_constrained(self) -> bool:
        return bool(self.params.structured_outputs or self.tool_use.needs_grammar)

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
