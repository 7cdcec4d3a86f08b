"""Rewrites a JSON schema into the keywords that llguidance enforces.

A rewrite may allow fewer values than the schema did, but never more. What has no such rewrite is left in place, for
llguidance to refuse.
"""

import time
from collections.abc import Iterable
from itertools import combinations
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from kvferry.engine.text.lark import Schema, Unenforceable

Names = frozenset[str]

CPU_SECONDS = 0.8
PROOF_DEPTH = 4  # how far into nested objects to look for what tells two branches apart
NESTING = {"additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems"}
NESTING_BY_NAME = {"$defs", "definitions", "patternProperties", "properties"}
# These need not reach llguidance, which would refuse some of them beside a recursive reference.
DROPPED = {"$anchor", "$defs", "$id", "definitions", "deprecated", "discriminator", "id", "nullable"}
PLAIN_KEYWORDS = {"$defs", "$id", "$schema", "definitions", "description", "properties", "required", "title", "type"}
SCALARS = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
TYPES = SCALARS | {list: "array", dict: "object"}

_YEAR, _FOURTH = "(000[1-9]|00[1-9].|0[1-9]..|[1-9]...)", "(0[48]|[2468][048]|[13579][26])"
REAL_DATE = f"^({_YEAR}-(0[^2]|1|02-[01]|02-2[0-8])|(..{_FOURTH}|{_FOURTH}00)-02-29)"
_UUIDS = {"uuid": "@{4}-@"} | {f"uuid{version}": f"{version}@@@-[89abAB]" for version in range(1, 9)}
UUIDS = {name: ("^@{8}-@{4}-" + part + "@{3}-@{12}$").replace("@", "[0-9a-fA-F]") for name, part in _UUIDS.items()}
BASE64 = "^(@{4})*(@[AQgw]==|@@[AEIMQUYcgkosw048]=)?$"
ANY_TEXT = ("binary", "directory-path", "double", "file-path", "float", "int32", "int64", "password", "path")
# What stands for each format. llguidance's own let through the year 0, 29 February in any year, and second 60.
FORMATS: dict[str, Schema] = {
    **{name: {} for name in ANY_TEXT},
    **{name: {"format": name} for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri")},
    **{name: {"format": "uri"} for name in ("iri", "iri-reference", "uri-reference", "url")},
    **{name: {"pattern": pattern} for name, pattern in UUIDS.items()},
    **{name: {"pattern": BASE64.replace("@", "[A-Za-z0-9+/]")} for name in ("base64", "byte")},
    "base64url": {"pattern": "^([A-Za-z0-9_-]{4})*$"},  # libraries disagree about padding
    "date": {"format": "date", "pattern": REAL_DATE},
    "date-time": {"format": "date-time", "pattern": REAL_DATE, "allOf": [{"pattern": "^.{17}[0-5]"}]},
    "time": {"format": "time", "pattern": "^.{6}[0-5]"},
    "idn-email": {"format": "email"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "json-pointer": {"pattern": "^(/([^~/]|~[01])*)*$"},
}
# llguidance has no look-ahead. These are the patterns of pydantic's Decimal and zod's email, with and without it.
LOOK_AHEADS = {
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)$",
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    ),
}


def enforceable(schema: Any, within: Schema | None = None) -> Schema:
    """The schema for llguidance. Each `$ref` in it points to a numbered definition, or to the root.

    If it is a part of another schema, its references are read `within` that one.
    """
    rewriter = _Rewriter(schema if within is None else within, schema)
    root = rewriter.rewrite(_closed(schema if isinstance(schema, dict) else {"allOf": [schema]}))
    # The list grows during the loop, so a long chain of references needs no recursion.
    definitions = {str(number): rewriter.rewrite(*each) for number, each in enumerate(rewriter.referred)}
    return {**root, "$defs": definitions}


def _closed(schema: Schema) -> Schema:
    """An object that only lists its properties gets no others: a model may invent them without end."""
    properties, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= PLAIN_KEYWORDS and isinstance(properties, dict) and isinstance(required, list)
    if not (is_plain and properties and all(str(name) in properties for name in required)):
        return schema
    return schema | {"additionalProperties": False}


class _Shape(NamedTuple):
    """An outline of one alternative of a schema. Every value of the alternative fits it, and others may too."""

    types: Names = frozenset(TYPES.values())
    values: frozenset[Any] | None = None  # None is any value
    required: Names = frozenset()
    parts: tuple[Schema, ...] = ()  # the schemas that describe its properties

    @classmethod
    def of(cls, node: Schema) -> "_Shape":
        """From the node's own keywords, without its branches."""
        declared = node.get("type", list(TYPES.values()))
        names = [declared] if isinstance(declared, str) else declared
        types = frozenset("number" if name == "integer" else name for name in names)
        values = [node["const"]] if "const" in node else node.get("enum")
        if values is not None:
            types &= {TYPES[type(value)] for value in values}
            values = frozenset(type(value) if isinstance(value, list | dict) else value for value in values)
        return cls(types, values, frozenset(node.get("required", ())), (node,))

    def meet(self, other: "_Shape") -> "_Shape | None":
        """What fits both, or None if nothing can."""
        known = [shape.values for shape in (self, other) if shape.values is not None]
        values, types = known[0] & known[-1] if known else None, self.types & other.types
        if not types or values == frozenset():
            return None
        return _Shape(types, values, self.required | other.required, self.parts + other.parts)


class _Rewriter:
    """Reads the user's schema and never changes it, so that every proof is about what the user wrote."""

    def __init__(self, root: Schema, start: Any) -> None:
        self.referred: list[tuple[Any, Names]] = []
        self._pointers: dict[tuple[int, Names], str] = {(id(start), frozenset()): "#"}
        self._deadline = time.thread_time() + CPU_SECONDS
        self._root, self._named = root, {"": root}
        self._bases: dict[int, str] = {}
        self._known_shapes: dict[int, list[_Shape]] = {}
        self._index(root, "")

    def rewrite(self, node: Any, tags: Names = frozenset()) -> Any:
        """`tags` are the properties that the unions around this node need it to have."""
        self._check_time()
        if isinstance(node, list):
            return [self.rewrite(each, tags) for each in node]
        if not isinstance(node, dict):
            return {"required": sorted(tags)} if tags and node is True else node
        union = "oneOf" if "oneOf" in node else "anyOf"
        new = {key: value for key, value in node.items() if key not in DROPPED and not key.startswith("x-")}
        for key in NESTING_BY_NAME & new.keys():
            new[key] = {name: self.rewrite(each) for name, each in node[key].items()}
        for key in NESTING & new.keys():
            new[key] = self.rewrite(node[key], tags | self._tags(node, union) if key == union else frozenset())
        # Tags go into a reference's target, since llguidance allows no keyword beside a recursive reference.
        if "$ref" in node:
            new["$ref"] = self._pointer(self._target(node), tags)
        elif tags and union not in node:
            new["required"] = node.get("required", []) + sorted(tags.difference(node.get("required", [])))
        if "oneOf" in node:
            _also(new, {"anyOf": new.pop("oneOf")})
        if node.get("not") == {} or node.get("not") is True:
            del new["not"]
            _also(new, {"allOf": [False]})
        if "propertyNames" in node and (keywords := self._for_names(node, new)) is not None:
            del new["propertyNames"]
            new |= keywords
        if node.get("pattern") in LOOK_AHEADS:
            new["pattern"] = LOOK_AHEADS[node["pattern"]]
        # zod spells out each format of its own in a pattern.
        if "format" in node and (node["format"] in FORMATS or "pattern" in node):
            _also(new, FORMATS.get(new.pop("format"), {}))
        return {"anyOf": [new, {"type": "null"}]} if node.get("nullable") is True else new

    def _for_names(self, node: Schema, new: Schema) -> Schema | None:
        """The keywords that do the work of `propertyNames`, if there are any."""
        names = node["propertyNames"]
        if isinstance(names, dict) and names.keys() == {"$ref"}:
            names = self._target(names)
        if not isinstance(names, dict):
            return {} if names is True else None
        rules = names.keys() - DROPPED - {"default", "description", "examples", "title", "type"}
        if names.get("type", "string") != "string" or (rules and "patternProperties" in node):
            return None
        if not rules:
            return {}
        value = node.get("additionalProperties", True)
        if isinstance(value, dict):  # a copy for each name would multiply at each level of nesting
            value = {"$ref": self._pointer(value, frozenset())}
        listed = new.get("properties", {})
        if rules in ({"enum"}, {"const"}):
            allowed = [names["const"]] if "const" in names else names["enum"]
            if not isinstance(allowed, list) or not all(isinstance(name, str) for name in allowed):
                return None
            return {"properties": {name: listed.get(name, value) for name in allowed}, "additionalProperties": False}
        if rules == {"pattern"}:
            pattern = names["pattern"]
        elif rules == {"format"} and names["format"] in UUIDS:
            pattern = UUIDS[names["format"]]
        elif rules <= {"minLength", "maxLength"}:
            pattern = f"^.{{{names.get('minLength', 0):d},{names.get('maxLength', '')}}}$"
        else:
            return None
        return None if listed else {"patternProperties": {pattern: value}, "additionalProperties": False}

    def _tags(self, node: Schema, union: str) -> Names:
        """What a union's branches must require so that a value of one matches no other."""
        if union == "anyOf" and "discriminator" not in node:
            return frozenset()
        branches = [self._both([_Shape.of(node)], self._shapes(branch)) for branch in node[union]]
        objects = [shape for branch in branches for shape in branch if "object" in shape.types]
        listed = [{name for part in shape.parts for name in part.get("properties", ())} for shape in objects]
        shared = sorted(set.intersection(*listed)) if listed else []
        discriminator = node.get("discriminator")
        named = discriminator.get("propertyName") if isinstance(discriminator, dict) else discriminator
        # The named tag comes first: pydantic reads it even where the branches differ without it.
        for tag in [named] * (named in shared) + [None, *shared]:
            tags = frozenset([] if tag is None else [tag])
            if union == "anyOf" or self._exclusive(branches, tags):
                return tags
        raise Unenforceable("it has a oneOf whose branches may overlap (use anyOf, or give each branch a const tag)")

    def _exclusive(self, branches: list[list[_Shape]], tags: Names) -> bool:
        shapes = [shape for branch in branches for shape in branch]
        values = [value for shape in shapes for value in shape.values or ()]
        if all(shape.values for shape in shapes) and len(set(values)) == len(values):
            return True  # a long list of constants need not be compared in pairs
        return all(self._apart(first, second, tags, PROOF_DEPTH) for first, second in combinations(branches, 2))

    def _apart(self, first: list[_Shape], second: list[_Shape], tags: Names, depth: int) -> bool:
        """Whether no value that has the tags fits both. False if that can't be proved."""
        for shape in self._both(first, second):
            if shape.types != {"object"} or not depth:
                return False
            if not any(self._impossible(shape, name, depth) for name in [*tags, *sorted(shape.required)]):
                return False
        return True

    def _impossible(self, shape: _Shape, name: str, depth: int) -> bool:
        """Whether the shape's parts can agree on no value for a property."""
        shapes = [_Shape()]
        for part in shape.parts:
            others = True if "patternProperties" in part else part.get("additionalProperties", True)
            shapes = self._both(shapes, self._shapes(part.get("properties", {}).get(name, others)))
        return self._apart(shapes, [_Shape()], frozenset(), depth - 1)

    def _shapes(self, node: Any) -> list[_Shape]:
        if not isinstance(node, dict):
            return [] if node is False else [_Shape()]
        if id(node) in self._known_shapes:
            return self._known_shapes[id(node)]
        if "$ref" in node:  # older drafts ignore the keywords beside it
            shapes = self._shapes(self._target(node))
        else:
            shapes = [] if node.get("not") == {} else [_Shape.of(node)]
            for branches in [node[key] for key in ("anyOf", "oneOf") if key in node]:
                shapes = self._both(shapes, (shape for branch in branches for shape in self._shapes(branch)))
            for part in node.get("allOf", ()):
                shapes = self._both(shapes, self._shapes(part))
        if node.get("nullable") is True:
            shapes = [*shapes, _Shape(frozenset({"null"}))]
        return self._known_shapes.setdefault(id(node), shapes)

    def _both(self, first: list[_Shape], second: Iterable[_Shape]) -> list[_Shape]:
        """The shapes of the values that fit one of each."""
        self._check_time()
        shapes = []
        for other in second:
            for one in first:
                self._check_time()
                if shape := one.meet(other):
                    shapes.append(shape)
        return shapes

    def _index(self, node: Any, base: str) -> None:
        """Note each `$id` and `$anchor`, and the address from which each node's reference starts."""
        self._check_time()
        if isinstance(node, list):
            for each in node:
                self._index(each, base)
        elif isinstance(node, dict):
            if isinstance(node.get("$id"), str):
                address, _, anchor = node["$id"].partition("#")
                base = urljoin(base, address)
                self._named.setdefault(f"{base}#{anchor}" if anchor else base, node)
            if "$anchor" in node:
                self._named[f"{base}#{node['$anchor']}"] = node
            self._bases[id(node)] = base
            for key in NESTING & node.keys():
                self._index(node[key], base)
            for key in NESTING_BY_NAME & node.keys():
                self._index(list((node[key] or {}).values()), base)
            if "propertyNames" in node:
                self._index(node["propertyNames"], base)

    def _target(self, node: Schema) -> Any:
        address, _, fragment = node["$ref"].partition("#")
        document = urljoin(self._bases.get(id(node), self._bases[id(self._root)]), address)
        anchor, *steps = unquote(fragment).split("/")
        try:
            target: Any = self._named[f"{document}#{anchor}" if anchor else document]
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise Unenforceable(f"it refers to {node['$ref'][:200]!r}, which is not in the schema") from None
        return target

    def _pointer(self, target: Any, tags: Names) -> str:
        if (id(target), tags) not in self._pointers:
            self._pointers[id(target), tags] = f"#/$defs/{len(self.referred)}"
            self.referred.append((target, tags))
        return self._pointers[id(target), tags]

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise Unenforceable(f"it takes over {CPU_SECONDS} s to read")


def _also(schema: Schema, keywords: Schema) -> None:
    """Add keywords without replacing any that the schema has."""
    if schema.keys() & keywords.keys():
        keywords = {"allOf": [*schema.get("allOf", []), keywords]}
    schema.update(keywords)
