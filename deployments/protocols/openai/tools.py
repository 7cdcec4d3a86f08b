"""The fields of a chat body that are about tools."""

from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field

from kvferry.engine.text.tool_use import Tool, ToolUse


class Name(BaseModel):
    name: str


class Function(Name):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(BaseModel):
    type: Literal["function"] = "function"
    function: Function

    def internal(self) -> Tool:
        function = self.function
        return Tool(function.name, function.description, function.parameters, bool(function.strict))


class Grammar(BaseModel):
    syntax: Literal["lark", "regex"]
    definition: str


class TextFormat(BaseModel):
    type: Literal["text"]


class GrammarFormat(BaseModel):
    type: Literal["grammar"]
    grammar: Grammar


class Custom(Name):
    description: str | None = None
    format: TextFormat | GrammarFormat | None = None


class CustomTool(BaseModel):
    type: Literal["custom"]
    custom: Custom

    def internal(self) -> Tool:
        custom = self.custom
        grammar = custom.format.grammar if isinstance(custom.format, GrammarFormat) else None
        syntax, definition = (grammar.syntax, grammar.definition) if grammar else (None, None)
        return Tool(custom.name, custom.description, custom=True, syntax=syntax, grammar=definition)


class NamedTool(BaseModel):
    type: Literal["function", "custom"] = "function"
    function: Name = Field(validation_alias=AliasChoices("function", "custom"))


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1, fail_fast=True)


class AllowedChoice(BaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class CalledFunction(Name):
    arguments: str | dict[str, Any] | None = None


class CalledCustom(Name):
    input: str = ""


class ToolCall(BaseModel):
    """In an earlier message of the assistant. It has `function` or `custom`."""

    id: str | None = None
    type: Literal["function", "custom"] | None = None
    function: CalledFunction | None = None
    custom: CalledCustom | None = None


class ToolFields(BaseModel):
    tools: list[FunctionTool | CustomTool] = Field(default=[], fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedChoice = "auto"
    parallel_tool_calls: bool = True

    def tool_use(self) -> ToolUse:
        tools = [tool.internal() for tool in self.tools]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedTool):
            return ToolUse(tools, "required", [choice.function.name], parallel=False)
        if isinstance(choice, AllowedChoice):
            names = [each.function.name for each in choice.allowed_tools.tools]
            return ToolUse(tools, choice.allowed_tools.mode, names, parallel)
        return ToolUse(tools, choice, parallel=parallel)
