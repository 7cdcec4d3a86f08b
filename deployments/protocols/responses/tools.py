"""The tools of a request, and the flat names by which a model knows them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, model_validator

from kvferry.deployments.protocols.bodies import Json, known_type
from kvferry.engine.text.tool_use import Tool, ToolUse

# Codex offers these unasked, so refusing them would refuse Codex. Deferred tools need no search: all are in the prompt.
SKIPPED = ("web_search", "tool_search")
NOT_HOSTED = "This server runs no tools itself. Leave it out, or offer it as a function that your client runs"


class FunctionDefinition(BaseModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, bool(self.strict))


class InputFormat(BaseModel):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _grammar_is_whole(self) -> Self:
        if self.type == "grammar" and not (self.syntax and self.definition):
            raise ValueError("A grammar needs a syntax and a definition. Give both")
        return self


class CustomDefinition(BaseModel):
    type: Literal["custom"]
    name: str
    description: str | None = None
    format: InputFormat | None = None

    def tool(self) -> Tool:
        tool = Tool(self.name, self.description, custom=True)
        if self.format and self.format.type == "grammar":
            return replace(tool, syntax=self.format.syntax, grammar=self.format.definition)
        return tool


Single = FunctionDefinition | CustomDefinition


class Namespace(BaseModel):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[Annotated[Single, Field(discriminator="type"), known_type(Single, NOT_HOSTED)]] = Field(fail_fast=True)


def _without_skipped(given: Any) -> Any:
    if not isinstance(given, list):
        return given
    return [each for each in given if not (isinstance(each, dict) and str(each.get("type")).startswith(SKIPPED))]


AnyTool = Single | Namespace
Tools = Annotated[
    list[Annotated[AnyTool, Field(discriminator="type"), known_type(AnyTool, NOT_HOSTED)]],
    Field(fail_fast=True),
    BeforeValidator(_without_skipped),
]


class ChosenTool(BaseModel):
    type: Literal["function", "custom", "namespace"]
    name: str
    namespace: str | None = None


class AllowedSubset(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenTool], Field(fail_fast=True), BeforeValidator(_without_skipped)]


Choice = ChosenTool | AllowedSubset
Mode = Literal["none", "auto", "required"]
CHOICE: TypeAdapter[Choice] = TypeAdapter(
    Annotated[Choice, Field(discriminator="type"), known_type(Choice, NOT_HOSTED)]
)
MODE: TypeAdapter[Mode] = TypeAdapter(Mode)
# A plain union would report a bad mode as a failure to be an object.
ToolChoice = Annotated[
    Choice | Mode, BeforeValidator(lambda given: (MODE if isinstance(given, str) else CHOICE).validate_python(given))
]


def flat_name(namespace: str | None, name: str) -> str:
    """Underscores, since every model's call format can spell them."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    """Chat templates know no namespaces, so a tool in one gets its name as a prefix."""

    def __init__(self, tools: Sequence[AnyTool]) -> None:
        self._tools: list[Tool] = []
        self._places: dict[str, tuple[str, str]] = {}  # the namespace and the name, by flat name
        for each in tools:
            self._tools += self._flatten(each) if isinstance(each, Namespace) else [each.tool()]

    def names_of(self, flat: str) -> Json:
        """The fields by which a call names its tool."""
        if flat not in self._places:
            return {"name": flat}
        namespace, name = self._places[flat]
        return {"name": name, "namespace": namespace}

    def tool_use(self, choice: Choice | Mode, parallel: bool) -> ToolUse:
        if isinstance(choice, str):
            return ToolUse(self._tools, choice, parallel=parallel)
        if isinstance(choice, ChosenTool):
            return ToolUse(self._tools, "required", self._allowed([choice]), parallel=False)
        return ToolUse(self._tools, choice.mode, self._allowed(choice.tools), parallel)

    def _allowed(self, named: list[ChosenTool]) -> list[str]:
        whole = {each.name for each in named if each.type == "namespace"}
        members = [flat for flat, (namespace, _) in self._places.items() if namespace in whole]
        return members + [flat_name(each.namespace, each.name) for each in named if each.type != "namespace"]

    def _flatten(self, namespace: Namespace) -> Iterator[Tool]:
        for number, member in enumerate(namespace.tools):
            tool = replace(member.tool(), name=flat_name(namespace.name, member.name))
            self._places[tool.name] = namespace.name, member.name
            if number == 0 and namespace.description:  # once, since it may be long
                about = f"About the tools named {flat_name(namespace.name, '*')}: {namespace.description}"
                tool = replace(tool, description=f"{tool.description or ''}\n\n{about}".lstrip())
            yield tool
