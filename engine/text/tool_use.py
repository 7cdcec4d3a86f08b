"""The tools that a conversation offers, and which of them the reply may or must call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kvferry.engine.errors import InvalidRequest

ToolChoice = Literal["none", "auto", "required"]
NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
INPUT = "input"  # the one parameter of a custom tool


@dataclass(frozen=True)
class Tool:
    """A function, or a custom tool, whose input is one text. A model sees that as a function of one string."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False  # the arguments are held to the schema
    custom: bool = False
    syntax: Literal["lark", "regex"] | None = None
    grammar: str | None = None  # in that syntax; a custom tool's input is held to it

    @property
    def schema(self) -> dict[str, Any]:
        if self.custom:
            return NO_PARAMETERS | {"properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
        return {"type": "object"} | (self.parameters or NO_PARAMETERS)

    def for_template(self) -> dict[str, Any]:
        """In the form that chat templates read."""
        description, parameters = self.description, self.parameters
        if self.custom:
            form = f"The input must match this {self.syntax} grammar:\n{self.grammar}" if self.grammar else ""
            description = "\n\n".join(filter(None, (description, form)))
            parameters = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
        function = {"name": self.name, "description": description, "parameters": parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@dataclass(frozen=True)
class ToolUse:
    """To force one call of one tool, set `choice="required"`, `allowed=[name]` and `parallel=False`."""

    tools: Sequence[Tool] = ()  # the prompt lists them all, whatever the choice
    choice: ToolChoice = "auto"
    allowed: Sequence[str] | None = None  # only these may be called
    parallel: bool = True  # a reply may have several calls

    def __post_init__(self) -> None:
        known = {tool.name for tool in self.tools}
        if wrong := [name for name in known if not NAME.fullmatch(name)]:
            message = f"A tool is named '{min(wrong)[:200]}'. Use up to 128 letters, digits, '_', '.' and '-'."
            raise InvalidRequest(message, "tools")
        if len(known) < len(self.tools):
            raise InvalidRequest("Two tools have the same name. Rename one.", "tools")
        if unknown := set(self.allowed or ()) - known:
            message = f"tool_choice names '{min(unknown)[:200]}', which is not in tools. Add it."
            raise InvalidRequest(message, "tool_choice")
        if self.choice == "required" and not self.callable:
            raise InvalidRequest("tool_choice is 'required', but there are no tools. Add some.", "tool_choice")

    @property
    def callable(self) -> list[Tool]:
        if self.choice == "none":
            return []
        allowed = None if self.allowed is None else set(self.allowed)
        return [tool for tool in self.tools if allowed is None or tool.name in allowed]

    @property
    def needs_grammar(self) -> bool:
        tools = self.callable
        is_limited = self.choice == "required" or not self.parallel
        return bool(tools) and (is_limited or any(tool.strict or tool.grammar for tool in tools))
