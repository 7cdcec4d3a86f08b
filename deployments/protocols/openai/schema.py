"""The bodies that the HTTP routes accept."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    WrapValidator,
    model_validator,
)

from kvferry.deployments.processing.model import ServedModel
from kvferry.deployments.processing.request import (
    Conversation,
    Effort,
    InferenceRequest,
    MessageRole,
    Prompt,
    Thinking,
    sampling_params,
)
from kvferry.deployments.protocols.bodies import Body
from kvferry.deployments.protocols.extensions import SamplingFields
from kvferry.deployments.protocols.openai.tools import ToolCall, ToolFields
from kvferry.engine.errors import InvalidRequest, explain
from kvferry.engine.params import SamplingParams, StructuredOutputsParams

# Stopping at the first bad item matters: an error for each of a million would take seconds.
FAIL_FAST = Field(fail_fast=True)
TokenIds = Annotated[list[StrictInt], FAIL_FAST]
Strings = Annotated[list[str], FAIL_FAST]


def _check_prompts(given: Any, validate: Any) -> Any:
    try:
        prompt = validate(given)
    except ValidationError:
        raise ValueError("It must be a string, a list of token ids, or a list of either") from None
    if not all(_as_several(prompt)):
        raise ValueError("It is empty. Give some text, or at least one token")
    return prompt


def _as_several(prompt: Any) -> list[Any]:
    return prompt if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]


Prompts = Annotated[str | Strings | TokenIds | Annotated[list[TokenIds], FAIL_FAST], WrapValidator(_check_prompts)]


class OpenAIBody(Body):
    # Fields that never change a result, and fields that don't at these values.
    ignored: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "guided_decoding_backend"}
    )
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "include_reasoning": (True,),
        "suffix": ("",),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none", "auto"),
        **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
    }
    remedies: ClassVar[dict[str, str]] = {
        "functions": "Use tools.",
        "function_call": "Use tool_choice.",
    }


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class NamedSchema(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    strict: bool | None = Field(default=None, description="Either way, the reply follows the schema.")

    @model_validator(mode="after")
    def _schema_is_not_misplaced(self) -> Self:
        if self.model_extra and "definition" not in self.model_fields_set:
            raise ValueError(f"It has '{min(self.model_extra)[:100]}' but no 'schema'. Put the schema under that key")
        return self


class ResponseFormat(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('Write it as {"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}')
        return self


class InferenceBody(OpenAIBody):
    """The fields of every body that runs the model."""

    request_id: str | None = Field(default=None, min_length=1, max_length=256, description="It ends the reply's id.")
    priority: int = Field(default=0, ge=-(2**63), lt=2**63, description="A lower one is served sooner.")
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    cache_salt: str | None = Field(
        default=None, description="Requests share cached prefixes only with those of the same salt."
    )

    def _inference(self, prompts: list[Prompt], **more: Any) -> InferenceRequest:
        return InferenceRequest(
            prompts,
            model=self.model,
            name=self.request_id,
            priority=self.priority,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            cache_salt=self.cache_salt,
            **more,
        )


class GenerationBody(InferenceBody, SamplingFields):
    n: int | None = None
    logit_bias: Annotated[dict[int, float], FAIL_FAST] | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    stop: str | Strings | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputsParams | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = None
    bad_words: Strings | None = None
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    resumable: bool = Field(default=False, description="The stream can be resumed with the header Last-Event-ID.")

    def constraint(self) -> tuple[str, StructuredOutputsParams | None]:
        """The field that holds it, and the constraint."""
        asked, given = self.response_format, dict[str, Any]()
        if asked.type != "text":
            given["response_format"] = {
                "json": asked.json_schema.definition if asked.json_schema else {"type": "object"}
            }
        if self.structured_outputs:
            given["structured_outputs"] = self.structured_outputs
        for kind in ("json", "regex", "choice", "grammar"):  # vLLM's older names
            if (value := getattr(self, f"guided_{kind}")) is not None:
                given[f"guided_{kind}"] = {kind: value}
        if not given:
            return "structured_outputs", None
        field, *others = given
        if others:
            raise InvalidRequest(f"Give {field} or {others[0]}, not both.", field)
        try:
            return field, StructuredOutputsParams.model_validate(given[field])
        except ValidationError as error:
            raise InvalidRequest(explain(error.errors()), field) from None

    def _request(self, prompts: list[Prompt], logprobs: int | None, echo: bool = False) -> InferenceRequest:
        shared = GenerationBody.model_fields.keys() & SamplingParams.model_fields.keys() & self.model_fields_set
        given = {name: value for name in shared if (value := getattr(self, name)) is not None}
        field, given["structured_outputs"] = self.constraint()
        given |= {"logprobs": logprobs, "prompt_logprobs": logprobs if echo else None}
        params = sampling_params(given, chat=isinstance(prompts[0], Conversation))
        return self._inference(prompts, params=params, echo=echo, constraint_field=field)


class CompletionBody(GenerationBody):
    prompt_fields = frozenset({"prompt"})

    prompt: Prompts
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0)
    add_special_tokens: bool = True

    def request(self, _: ServedModel) -> InferenceRequest:
        request = self._request(_as_several(self.prompt), self.logprobs, self.echo)
        return replace(request, add_special_tokens=self.add_special_tokens)


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: MessageRole
    content: str | Annotated[list[dict[str, Any]], FAIL_FAST] | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] | None = None


class ConversationFields(ToolFields):
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: Effort | None = None

    def thinking(self) -> Thinking:
        return Thinking(effort=self.reasoning_effort)

    def conversation(self, messages: list[ChatMessage]) -> Conversation:
        options = self.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
        plain = [message.model_dump(exclude_none=True) for message in messages]
        return Conversation(plain, self.chat_template_kwargs | options, self.tool_use(), self.thinking())


class ChatBody(GenerationBody, ConversationFields):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0)
    thinking_token_budget: int | None = Field(default=None, ge=0)

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs. Set logprobs to true.", "top_logprobs")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    def thinking(self) -> Thinking:
        return replace(super().thinking(), budget=self.thinking_token_budget)

    def request(self, _: ServedModel) -> InferenceRequest:
        return self._request([self.conversation(self.messages)], self.top_logprobs if self.logprobs else None)


class EmbeddingBody(InferenceBody):
    prompt_fields = frozenset({"input"})

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_special_tokens: bool = True

    def request(self, model: ServedModel) -> InferenceRequest:
        if self.dimensions not in (None, model.embedding_size):
            message = f"This model's embeddings have {model.embedding_size} dimensions, and can't be cut. Leave it out."
            raise InvalidRequest(message, "dimensions")
        return self._inference(_as_several(self.input), embed=True, add_special_tokens=self.add_special_tokens)


class TokenizeBody(OpenAIBody, ConversationFields):
    prompt: str | None = None
    messages: Annotated[list[ChatMessage], FAIL_FAST] | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("Give either prompt or messages.", "prompt")
        return self


class DetokenizeBody(OpenAIBody):
    prompt_fields = frozenset({"tokens"})

    tokens: TokenIds
