"""What a client asks for, whichever protocol it came by."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import ValidationError

from kvferry.engine.adapter import Adapter
from kvferry.engine.errors import InvalidRequest, explain
from kvferry.engine.params import SamplingParams
from kvferry.engine.request import Limits
from kvferry.engine.text.messages import Message
from kvferry.engine.text.tool_use import ToolUse

MessageRole = Literal["system", "developer", "user", "assistant", "tool", "function"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
RESERVED_VARIABLES = {"self", "chat_template", "conversation", "messages", "tokenize", "return_dict", "tools"}
USUAL_MAX_TOKENS: int = SamplingParams.model_fields["max_tokens"].default


@dataclass(frozen=True)
class Thinking:
    """What is left as None is up to the model's template. A model that can't think ignores all three."""

    enabled: bool | None = None
    effort: Effort | None = None  # "none" turns thinking off, and the others turn it on
    budget: int | None = None  # the most tokens that a choice may think for

    @property
    def is_on(self) -> bool | None:
        if self.enabled is not None or self.effort is None:
            return self.enabled
        return self.effort != "none"


@dataclass(frozen=True)
class Conversation:
    """Messages are in the form of OpenAI's chat API. An assistant's may also have `reasoning`, a string."""

    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    tool_use: ToolUse = field(default_factory=ToolUse)
    thinking: Thinking = Thinking()

    def __post_init__(self) -> None:
        if reserved := self.variables.keys() & RESERVED_VARIABLES:
            message = f"chat_template_kwargs has '{min(reserved)}', which is not a template variable. Leave it out."
            raise InvalidRequest(message, "chat_template_kwargs")


Prompt = str | list[int] | Conversation


@dataclass(frozen=True)
class InferenceRequest:
    """It becomes one engine `Request` for each prompt. A conversation is always the only prompt."""

    prompts: Sequence[Prompt]
    params: SamplingParams = field(default_factory=lambda: SamplingParams(max_tokens=0))
    model: str | None = None
    adapter: Adapter | None = None  # the one that `model` names, once it has been looked up
    add_special_tokens: bool = True  # to a plain text
    cache_salt: str | None = None
    echo: bool = False  # each prompt leads its reply
    embed: bool = False
    constraint_field: str = "structured_outputs"  # what an error calls the constraint
    name: str | None = None  # the reply's, from which its ids derive; random by default
    priority: int = 0  # lower goes first
    truncate_prompt_tokens: int | None = None  # -1 keeps all that fit
    cut_max_tokens: bool = False  # a max_tokens that overruns the context is cut, not refused
    only_tokenize: bool = False  # so its prompt needn't fit the context
    seeds: random.Random | None = None  # gives its prompts their seeds if it sets none, in place of the server's

    @property
    def conversation(self) -> Conversation | None:
        return next((prompt for prompt in self.prompts[:1] if isinstance(prompt, Conversation)), None)

    @property
    def tool_use(self) -> ToolUse:
        return self.conversation.tool_use if self.conversation else ToolUse()

    @property
    def is_constrained(self) -> bool:
        """One that only counts or scores its prompt needs no grammar."""
        return self.params.max_tokens != 0 and bool(self.params.structured_outputs or self.tool_use.needs_grammar)

    @property
    def needs_tokenizer(self) -> bool:
        has_text = not all(isinstance(prompt, list) for prompt in self.prompts)
        return has_text or self.echo or self.is_constrained or bool(self.params.bad_words)

    def kept_tokens(self, context: int) -> int | None:
        """How many of a prompt's tokens to keep, or None for all: the last, or for an embedding the first."""
        if self.truncate_prompt_tokens != -1:
            return self.truncate_prompt_tokens
        wanted = self.params.max_tokens
        return max(1, context - (max(1, self.params.min_tokens) if wanted is None else wanted))

    def check_fits(self, prompt_tokens: int, limits: Limits) -> None:
        """A length of reply that the client has set is refused if it overruns the context. A default is cut."""
        params, context = self.params, limits.max_model_len
        prompt_tokens = min(prompt_tokens, self.kept_tokens(context) or prompt_tokens)
        is_set = "max_tokens" in params.model_fields_set and not self.cut_max_tokens
        reply_tokens = max(params.min_tokens, params.max_tokens != 0, (params.max_tokens or 0) if is_set else 0)
        if prompt_tokens + reply_tokens > context:
            raise limits.too_long(prompt_tokens, reply_tokens)


def sampling_params(given: Mapping[str, Any], chat: bool) -> SamplingParams:
    """Check a client's fields. A reply to a conversation may run to the end of the context."""
    if "max_tokens" not in given and (chat or given.get("min_tokens", 0) > USUAL_MAX_TOKENS):
        given = {**given, "max_tokens": None if chat else given["min_tokens"]}
    try:
        return SamplingParams(**given)
    except ValidationError as error:
        problems = error.errors()
        raise InvalidRequest(explain(problems), next(map(str, problems[0]["loc"]), "min_tokens")) from None
