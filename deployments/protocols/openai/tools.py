"""The fields of a chat body that are about tools."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from kvferry.engine.text import tool_use


class Name(BaseModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")


class Function(Name):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def internal(self) -> tool_use.Tool:
        return tool_use.Tool(self.name, self.description, self.parameters, bool(self.strict))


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

    def tool_use(self) -> tool_use.ToolUse:
        tools = [tool.function.internal() for tool in self.tools]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedTool):
            return tool_use.ToolUse(tools, "required", [choice.function.name], parallel=False)
        if isinstance(choice, AllowedChoice):
            names = [each.function.name for each in choice.allowed_tools.tools]
            return tool_use.ToolUse(tools, choice.allowed_tools.mode, names, parallel)
        return tool_use.ToolUse(tools, choice, parallel=parallel)
