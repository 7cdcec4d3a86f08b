"""The bodies of the Responses API."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, model_serializer, model_validator

from kvferry.deployments.processing.request import Conversation, Effort, InferenceRequest, Thinking
from kvferry.deployments.protocols.bodies import Json
from kvferry.deployments.protocols.extensions import ExtendedBody
from kvferry.deployments.protocols.responses.items import AdditionalTools, AnyItem, Items, chat_messages
from kvferry.deployments.protocols.responses.tools import Toolbox, ToolChoice, Tools
from kvferry.engine.errors import InvalidRequest

LOGPROBS = "message.output_text.logprobs"
ECHOED = {
    *("instructions", "previous_response_id", "max_output_tokens", "metadata", "reasoning", "text", "truncation"),
    *("tools", "tool_choice", "parallel_tool_calls", "top_logprobs", "store", "background"),
}


class ReplyFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    definition: Json | None = Field(default=None, alias="schema")
    strict: bool | None = Field(default=None, description="Either way, the reply follows the schema.")

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError('Write it as {"type": "json_schema", "name": ..., "schema": {...}}')
        return self

    @model_serializer(mode="wrap")
    def _only_a_schema_has_a_name(self, dump: Any) -> Any:
        return dump(self) if self.type == "json_schema" else {"type": self.type}


class TextConfig(BaseModel):
    format: ReplyFormat | None = ReplyFormat(type="text")


class ReasoningConfig(BaseModel):
    effort: Effort | None = None


class InputTokensBody(ExtendedBody):
    ignored: ClassVar[frozenset[str]] = frozenset(
        {"user", "safety_identifier", "service_tier", "client_metadata", "stream_options", "storage_routing"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "background_options"}
        | {"access_programs", "image", "max_tool_calls"}  # the last counts only hosted tools
    )
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "context_management": ([],),
        **dict.fromkeys(("conversation", "prompt", "moderation", "personality"), ()),
    }
    remedies: ClassVar[dict[str, str]] = {
        "conversation": "Use previous_response_id, or send the earlier items in input.",
        "prompt": "Send the prompt's text in instructions.",
        "context_management": "Shorten the input yourself, or set truncation to auto.",
    }

    input: Items = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Tools = Field(default=[])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    truncation: Literal["auto", "disabled"] = "disabled"

    def conversation(self, items: Sequence[AnyItem]) -> tuple[Conversation, Toolbox]:
        """`items` are the input, after what the previous response had."""
        if not (messages := chat_messages(self.instructions, items)):
            raise InvalidRequest("The input is empty. Give some text, or a list of items.", "input")
        added = [tool for item in items if isinstance(item, AdditionalTools) for tool in item.tools]
        toolbox = Toolbox(self.tools + added)
        tool_use = toolbox.tool_use(self.tool_choice, self.parallel_tool_calls)
        thinking = Thinking(effort=self.reasoning.effort)
        return Conversation(messages, self.chat_template_kwargs, tool_use, thinking), toolbox


class ResponseBody(InputTokensBody):
    max_output_tokens: int | None = Field(default=None, ge=1)
    include: list[str] = Field(default=[], fail_fast=True)
    top_logprobs: int = Field(default=0, ge=0)
    metadata: dict[str, str] = Field(default={}, fail_fast=True)
    store: bool = True
    background: bool = False

    @model_validator(mode="after")
    def _background_is_stored(self) -> Self:
        if self.background and not self.store:
            raise InvalidRequest("A background response has to be stored. Set store to true.", "background")
        return self

    def request(self, conversation: Conversation) -> InferenceRequest:
        logprobs = self.top_logprobs if self.top_logprobs or LOGPROBS in self.include else None
        sampling = {"max_tokens": self.max_output_tokens, "logprobs": logprobs}
        form = self.text.format or ReplyFormat(type="text")
        schema = {"type": "object"} if form.type == "json_object" else form.definition
        return self.inference_request(conversation, sampling, schema, "text")

    def echo(self) -> Json:
        """The fields that a response repeats. Its tools are those that the model was offered."""
        return dict.fromkeys(ECHOED) | self.model_dump(include=ECHOED, exclude_none=True, by_alias=True)


class RetrieveQuery(BaseModel):
    stream: bool = False
    starting_after: int | None = Field(default=None, ge=-1)

    @model_validator(mode="after")
    def _only_a_stream_is_resumed(self) -> Self:
        if self.starting_after is not None and not self.stream:
            raise InvalidRequest("starting_after resumes a stream. Set stream to true, or leave it out.", "stream")
        return self


class ItemsQuery(BaseModel):
    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def page(self, items: list[Json]) -> Json:
        ordered = items if self.order == "asc" else items[::-1]
        # A client may repeat an id. Going on from its last place, the pages still come to an end.
        ends = {item["id"]: number + 1 for number, item in enumerate(ordered)}
        if self.after and self.after not in ends:
            raise InvalidRequest(f"There is no input item '{self.after[:100]}'. Use a page's last_id.", "after")
        start = ends[self.after] if self.after else 0
        data = ordered[start : start + self.limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
        has_more = start + len(data) < len(ordered)
        return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more}
