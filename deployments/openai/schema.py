"""The bodies that the HTTP routes accept."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator, model_validator

from kvferry.engine.errors import InvalidRequest, explain, suggestion
from kvferry.engine.sampling.params import MAX_LOGPROBS, SamplingParams

MOST_PROMPTS = 2048
TokenIds = list[StrictInt]


class Body(BaseModel):
    """A null field counts as absent. A field that we don't know is refused: it might be meant to change the result."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    # Fields that never change a result, and fields that don't at these values.
    ignored: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"}
    )
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "suffix": ("",),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
    }

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("The body must be a JSON object, sent with Content-Type: application/json")
        kept: dict[str, Any] = {}
        for key, value in given.items():
            if key in cls.model_fields:
                kept |= {} if value is None else {key: value}
            elif value is not None and key not in cls.ignored and value not in cls.neutral.get(key, ()):
                remedy = "Leave it out." if key in cls.neutral else suggestion(key[:100], cls.model_fields)
                raise InvalidRequest(
                    f"The field '{key[:100]}' is not supported. {remedy}", key[:100], "unsupported_parameter"
                )
        return kept


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class GenerationBody(Body):
    """`SamplingParams` has the defaults and the bounds."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str | None = Field(
        default=None, description="Requests share cached prefixes only with those of the same salt."
    )

    def sampling(self, **settled: Any) -> SamplingParams:
        shared = GenerationBody.model_fields.keys() & SamplingParams.model_fields.keys() & self.model_fields_set
        try:
            return SamplingParams(**{name: getattr(self, name) for name in shared} | settled)
        except ValidationError as error:
            raise InvalidRequest(
                explain(error.errors()), next(map(str, error.errors()[0]["loc"]), "min_tokens")
            ) from None


class CompletionBody(GenerationBody):
    prompt: str | list[str] | TokenIds | list[TokenIds]
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _check_prompt(cls, given: Any, validate: Any) -> Any:
        try:
            prompt = validate(given)
        except ValidationError:
            raise ValueError("It must be a string, a list of token ids, or a list of either") from None
        several = bool(prompt) and isinstance(prompt, list) and not isinstance(prompt[0], int)
        if not prompt or (several and not all(prompt)):
            raise ValueError("It is empty. Give some text, or at least one token")
        if several and len(prompt) > MOST_PROMPTS:
            raise ValueError(
                f"There are {len(prompt)} prompts, above the limit of {MOST_PROMPTS}. Send several requests"
            )
        return prompt

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt

    def params(self) -> SamplingParams:
        longer = {"max_tokens": self.min_tokens} if self.max_tokens is None and (self.min_tokens or 0) > 16 else {}
        return self.sampling(logprobs=self.logprobs, prompt_logprobs=self.logprobs if self.echo else None, **longer)


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None


class Conversation(BaseModel):
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, given: dict[str, Any]) -> dict[str, Any]:
        if reserved := given.keys() & {"self", "chat_template", "conversation", "messages", "tokenize", "return_dict"}:
            raise ValueError(f"'{min(reserved)}' is not a template variable. Leave it out")
        return given

    def template_input(self, messages: list[ChatMessage]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        # `developer` is OpenAI's newer name for `system`, and open models' templates don't know it.
        plain = [each.model_dump() | ({"role": "system"} if each.role == "developer" else {}) for each in messages]
        options = self.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
        return plain, self.chat_template_kwargs | options


class ChatBody(GenerationBody, Conversation):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs. Set logprobs to true.", "top_logprobs")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    def params(self) -> SamplingParams:
        return self.sampling(max_tokens=self.max_tokens, logprobs=self.top_logprobs if self.logprobs else None)


class TokenizeBody(Body, Conversation):
    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("Give either prompt or messages.", "prompt")
        return self


class DetokenizeBody(Body):
    tokens: TokenIds
