"""The bodies of the Messages API."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, model_validator

from kvferry.deployments.processing.request import Conversation, Effort, InferenceRequest, Thinking
from kvferry.deployments.protocols.anthropic.blocks import Texts, Turn, chat_messages
from kvferry.deployments.protocols.bodies import Json, known_type
from kvferry.deployments.protocols.extensions import ExtendedBody
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.text.tool_use import Tool, ToolUse

OWN_TOOLS_ONLY = "Only Anthropic can run or describe that tool. Leave it out, or give a tool with an input_schema"


class ToolDefinition(BaseModel):
    type: Literal["custom"]
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: list[Any] | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\n\nExamples of its input: {examples}".lstrip()
        return Tool(self.name, description, self.input_schema, bool(self.strict))


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _has_its_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError('Write it as {"type": "tool", "name": ...}')
        return self


class ThinkingConfig(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(BaseModel):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(ExtendedBody):
    ignored: ClassVar[frozenset[str]] = frozenset(
        {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "billing_policy"}
        | {"user_profile_id", "workspace_id", "fallbacks", "fallback_credit_token", "server_timeout_minutes"}
        | {"context_management"}  # its edits are optional savings, and a reply reports none
    )
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "mcp_servers": ([],),
        **dict.fromkeys(("container", "compaction", "resumption", "thread", "output_format"), ()),
    }
    remedies: ClassVar[dict[str, str]] = {
        "mcp_servers": "Connect the client to them, and pass their tools in tools.",
        "output_format": "Use output_config.format.",
    }

    system: Texts = Field(default=[])
    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    tools: list[Annotated[ToolDefinition, known_type(ToolDefinition, OWN_TOOLS_ONLY, lambda _: "custom")]] = Field(
        default=[], fail_fast=True
    )
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()

    @model_validator(mode="after")
    def _blocks_fit_their_roles(self) -> Self:
        for number, turn in enumerate(self.messages):
            if kind := turn.misplaced():
                role = "user" if kind == "tool_result" else "assistant"
                message = f"messages.{number} has a {kind} block and the role {turn.role}. Give it the role {role}."
                raise InvalidRequest(message, "messages")
        return self

    def conversation(self) -> Conversation:
        messages, variables = list(chat_messages(self.system, self.messages)), dict(self.chat_template_kwargs)
        last = messages[-1]
        if last["role"] == "assistant" and "tool_calls" in last:
            raise InvalidRequest("The last message calls a tool. Add a user message with its tool_result.", "messages")
        if last["role"] == "assistant" and last["content"]:
            variables["continue_final_message"] = True
        elif last["role"] == "assistant" and len(messages) > 1:
            messages.pop()
        return Conversation(messages, variables, self._tool_use(), self._thinking())

    def _tool_use(self) -> ToolUse:
        tools, choice = [each.tool() for each in self.tools], self.tool_choice
        if choice.type == "tool":
            return ToolUse(tools, "required", [choice.name or ""], parallel=False)
        mode: Literal["none", "auto", "required"] = "required" if choice.type == "any" else choice.type
        return ToolUse(tools, mode, parallel=not choice.disable_parallel_tool_use)

    def _thinking(self) -> Thinking:
        if self.thinking.type == "disabled":
            return Thinking(enabled=False)
        return Thinking(True, self.output_config.effort, self.thinking.budget_tokens)


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=0)
    stop_sequences: list[str] = Field(default=[], fail_fast=True)

    def request(self) -> InferenceRequest:
        sampling = {"max_tokens": self.max_tokens, "stop": self.stop_sequences or None}
        form = self.output_config.format
        return self.inference_request(self.conversation(), sampling, form.definition if form else None, "output_config")
