"""The fields of a chat body that are about tools."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from kvferry.engine.errors import InvalidRequest
from kvferry.engine.text.tools import ToolUse

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Name(BaseModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")


class Function(Name):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(BaseModel):
    type: Literal["function"] = "function"
    function: Name


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1, fail_fast=True)


class AllowedChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class CalledFunction(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(BaseModel):
    """In an earlier message of the assistant."""

    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class ToolFields(BaseModel):
    tools: list[Tool] = Field(default=[], fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        known = {tool.function.name for tool in self.tools}
        if len(known) < len(self.tools):
            raise InvalidRequest("Two tools have the same name. Rename one.", "tools")
        if unknown := set(self.callable_names()) - known:
            raise InvalidRequest(f"tool_choice names '{min(unknown)}', which is not in tools. Add it.", "tool_choice")
        if self.tool_choice == "required" and not known:
            raise InvalidRequest("tool_choice is 'required', but there are no tools. Add some.", "tool_choice")
        return self

    def callable_names(self) -> list[str]:
        choice = self.tool_choice
        if isinstance(choice, str):
            return [] if choice == "none" else [tool.function.name for tool in self.tools]
        return [
            each.function.name for each in ([choice] if isinstance(choice, NamedTool) else choice.allowed_tools.tools)
        ]

    def tool_use(self) -> ToolUse | None:
        """None if nothing asked for needs a grammar."""
        choice, names = self.tool_choice, set(self.callable_names())
        functions = [tool.function for tool in self.tools if tool.function.name in names]
        is_named = isinstance(choice, NamedTool)
        required = (
            is_named or (choice.allowed_tools.mode if isinstance(choice, AllowedChoice) else choice) == "required"
        )
        parallel = self.parallel_tool_calls and not is_named
        bound = required or not parallel or self.is_constrained() or any(each.strict for each in functions)
        if not (functions and bound):
            return None
        schemas = {each.name: {"type": "object"} | (each.parameters or NO_PARAMETERS) for each in functions}
        return ToolUse(schemas, required, parallel)

    def is_constrained(self) -> bool:
        """Whether a reply that calls no tool is held to a form."""
        return False
