"""What a tool's schema says of its parameters, for the formats that don't write them as JSON.

Those write a string as bare text. Where a grammar can't hold bare text to the schema, it has the value written as JSON.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from kvferry.engine.text.lark import Lark, Schema, Unenforceable, either, literal, regex
from kvferry.engine.text.regular import as_regex
from kvferry.engine.text.tool_use import INPUT, Tool

NOTES = {"$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description", "examples"}
NOTES |= {"nullable", "readOnly", "title", "writeOnly"}
OBJECT_KEYWORDS = {"additionalProperties", "properties", "required", "type"}
KINDS = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
MOST_BRANCHES = 1000  # a larger union counts as any value, since the parser reads it between two tokens
EVERY_TYPE = frozenset({*KINDS.values(), "object"})


def enforced_schema(tool: Tool) -> Schema:
    """A custom tool's grammar becomes the pattern of its one string."""
    if not (tool.custom and tool.grammar):
        return tool.schema
    pattern = f"^(?:{as_regex(tool.syntax, tool.grammar)})$"
    return tool.schema | {"properties": {INPUT: {"type": "string", "pattern": pattern}}}


class Parameter:
    """A value's schema. It may be any JSON that a client sent."""

    def __init__(self, schema: Any, root: Schema, custom: Tool | None = None) -> None:
        self.schema, self.root, self._custom = schema, root, custom

    @classmethod
    def of(cls, tool: Tool) -> "Parameter":
        """The object of all its arguments."""
        schema = tool.schema
        return cls(schema, schema, tool if tool.custom else None)

    @cached_property
    def types(self) -> frozenset[str]:
        """Those that the value may have. An integer counts as a number."""
        return frozenset(kind for branch in self._branches for kind in _types(branch))

    @cached_property
    def is_bare(self) -> bool:
        """It is a string or null, and a grammar can hold its bare text to the schema."""
        if self.types - {"null"} != {"string"}:
            return False
        keywords = [_keywords(branch) - {"type"} for branch in self._values]
        if all(each in ({"enum"}, {"const"}) for each in keywords):
            return all(isinstance(branch.get("enum", []), list) for branch in self._values)
        bounds = [self._values[0].get(key, 0) for key in ("minLength", "maxLength")]
        return len(keywords) == 1 and keywords[0] <= {"minLength", "maxLength"} and {*map(type, bounds)} == {int}

    def bare_terminal(self) -> str:
        """For a string that `is_bare`."""
        if self._custom and self._custom.grammar:
            return regex(as_regex(self._custom.syntax, self._custom.grammar))
        first = self._values[0]
        if "enum" in first or "const" in first:
            values = [value for branch in self._values for value in _listed(branch) or ()]
            return either(literal(value) for value in values if isinstance(value, str))
        return f"/(?s:.{{{first.get('minLength', 0)},{first.get('maxLength', '')}}})/"

    @property
    def is_any_object(self) -> bool:
        only = self._only("object", OBJECT_KEYWORDS)
        is_open = only is not None and only.get("additionalProperties", True) in (True, {})
        return bool(only and is_open and not only.get("properties") and not only.get("required"))

    @cached_property
    def members(self) -> dict[str, tuple["Parameter", bool]] | None:
        """Each property, and whether it is required. None unless it is an object that only lists them."""
        if (only := self._only("object", OBJECT_KEYWORDS)) is None:
            return None
        properties, required = only.get("properties", {}), only.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            return None
        needed = set(map(str, required))
        if needed - properties.keys() or not (properties or only.get("additionalProperties") is False):
            return None
        return {key: (Parameter(each, self.root, self._custom), key in needed) for key, each in properties.items()}

    @property
    def items(self) -> "Parameter | None":
        """None unless it is an array that only has a schema for them."""
        only = self._only("array", {"items", "type"})
        return Parameter(only["items"], self.root) if only and isinstance(only.get("items"), dict) else None

    def member(self, key: str) -> "Parameter":
        """As far as it is known, whatever else the schema says."""
        listed = [branch.get("properties") for branch in self._values]
        schemas = [each[key] for each in listed if isinstance(each, dict) and key in each]
        return Parameter({"anyOf": schemas} if schemas else {}, self.root)

    def _only(self, kind: str, keywords: set[str]) -> Schema | None:
        is_plain = len(self._values) == 1 and _keywords(self._values[0]) <= keywords
        return self._values[0] if is_plain and self.types - {"null"} == {kind} else None

    @cached_property
    def _values(self) -> list[Schema]:
        return [branch for branch in self._branches if _types(branch) != {"null"}]

    @cached_property
    def _branches(self) -> list[Schema]:
        """The alternatives, with references followed and unions opened."""
        branches: list[Schema] = []
        seen, waiting = set(), [self.schema]
        for node in waiting:
            if len(waiting) > MOST_BRANCHES:
                return [{}]
            if id(node) in seen or node is False:
                continue
            seen.add(id(node))
            if not isinstance(node, dict):
                branches.append({})
            elif (inner := self._alternatives(node)) is None:
                branches.append(node)
            else:
                waiting += inner
                branches += [{"type": "null"}] * (node.get("nullable") is True)
        return branches

    def _alternatives(self, node: Schema) -> list[Any] | None:
        keywords = _keywords(node) - ({"type"} if node is self.root and "$ref" in node else set())
        if keywords == {"$ref"}:
            with suppress(LookupError, TypeError, AttributeError):
                target: Any = {"#": self.root}
                for step in node["$ref"].split("/"):
                    target = target[step]
                return [target]
        elif len(keywords) == 1 and keywords <= {"allOf", "anyOf", "oneOf"}:
            inner = node[min(keywords)]
            if isinstance(inner, list) and (len(inner) == 1 or "allOf" not in node):
                return inner
        return None


def listed_members(tool: Tool) -> dict[str, tuple[Parameter, bool]] | None:
    """For a grammar. None if the tool takes any arguments."""
    arguments = Parameter.of(tool)
    if arguments.is_any_object:
        return None
    if arguments.members is None:
        raise Unenforceable(f"this model's tool format needs the schema of '{tool.name}' to only list its properties")
    return arguments.members


def members_grammar(lark: Lark, members: Sequence[tuple[str, bool]], separator: str = "") -> str:
    """Items in their order, each with whether it is required. The separator is an item too."""
    first = later = '""'  # all from here on, when nothing and when something comes before it
    for item, is_required in reversed(members):
        item = lark.rule(item)
        first = lark.rule(f"{item} {later}" if is_required else f"{item} {later} | {first}")
        later = lark.rule(f"({separator} {item}){'' if is_required else '?'} {later}")
    return first


def _keywords(node: Schema) -> set[str]:
    return {key for key in node if key not in NOTES and not key.startswith("x-")}


def _listed(node: Schema) -> list[Any] | None:
    values = [node["const"]] if "const" in node else node.get("enum")
    return values if isinstance(values, list) else None


def _types(node: Schema) -> set[str]:
    declared = node.get("type", [*EVERY_TYPE])
    names = declared if isinstance(declared, list) else [declared]
    types = {"number" if name == "integer" else str(name) for name in names}
    if (values := _listed(node)) is not None:
        types &= {KINDS.get(type(value), "object") for value in values}
    return types | {"null"} if node.get("nullable") is True else types
