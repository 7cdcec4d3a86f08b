"""Writes the chart's values.schema.json. Run it with .venv/bin/python after changing a setting or chart-keys.yaml."""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic.json_schema import GenerateJsonSchema

from kvferry.cluster.config import SAME_IN_EVERY_POOL, AppSettings, PoolSettings
from kvferry.engine.settings import DTYPE_ALIASES
from kvferry.engine.sizes import UNITS, parse_size, parse_tokens

Schema = dict[str, Any]
HELM = Path(__file__).parents[1] / "helm"
TARGET = HELM / "kvferry" / "values.schema.json"


class AsWritten(GenerateJsonSchema):
    """Describes settings as people write them, before pydantic's validators have read them."""

    def function_before_schema(self, schema: Any) -> Schema:
        if schema["function"]["function"] is parse_tokens:
            number = super().function_before_schema(schema)
            return number | {"type": ["integer", "string"], "pattern": r"^([0-9]*\.?[0-9]+[km]|[0-9]+[KM]|auto)$"}
        if schema["function"]["function"] is not parse_size:
            return super().function_before_schema(schema)
        prefixes = "".join(sorted({unit[0] for unit in UNITS} - {"b"}))
        pattern = rf"^[0-9]*\.?[0-9]+ *([{prefixes}{prefixes.upper()}]([iI][bB]?|[bB])|[bB])?$"
        return {"type": ["string", "number"], "pattern": pattern, "minimum": 0}

    def literal_schema(self, schema: Any) -> Schema:
        aliases = [alias for alias, name in DTYPE_ALIASES.items() if name in schema["expected"]]
        return {"enum": [*schema["expected"], *aliases]}

    def union_schema(self, schema: Any) -> Schema:
        union = super().union_schema(schema)
        if all("enum" in each for each in union.get("anyOf", [{}])):
            return {"enum": [name for each in union["anyOf"] for name in each["enum"]]}
        return union

    def nullable_schema(self, schema: Any) -> Schema:
        """Without `anyOf`, for which Helm reports every branch."""
        inner = self.generate_inner(schema["schema"])
        if "enum" in inner:
            return inner | {"enum": [*inner["enum"], None]}
        if kind := inner.get("type"):
            return inner | {"type": [*([kind] if isinstance(kind, str) else kind), "null"]}
        return super().nullable_schema(schema)


def tidied(node: Any, definitions: Schema) -> Any:
    """With references spelled out, and objects closed. Defaults go: a size's would be in bytes, and read as GiB."""
    if isinstance(node, list):
        return [tidied(each, definitions) for each in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return tidied(definitions[node["$ref"].rpartition("/")[2]], definitions)
    tidy = {key: tidied(value, definitions) for key, value in node.items() if key not in ("title", "default")}
    return {"type": "object", "additionalProperties": False} | tidy if "properties" in tidy else tidy


def without(properties: Schema, *keys: str) -> Schema:
    return {key: value for key, value in properties.items() if key not in keys}


def values_schema() -> str:
    chart = yaml.safe_load((HELM / "chart-keys.yaml").read_text())
    application = AppSettings.model_json_schema(schema_generator=AsWritten)
    definitions = application["$defs"]
    engine = definitions["EngineSettings"]["properties"]
    engine["device"]["enum"] = ["auto", *chart["devices"]]
    own = without(definitions[PoolSettings.__name__]["properties"], "engine")
    pool = own | without(engine, *SAME_IN_EVERY_POOL) | chart["pool"]
    # The templates set frontend_resources, and have clearer messages for a missing model and a bad pool name.
    settings = without(application["properties"], "frontend_resources") | {
        "model": {"type": "string"},
        "pools": {"type": "object", "additionalProperties": {"properties": pool}},
    }
    root = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Written by scripts/chart_schema.py.",
        "required": ["frontend_replicas", *chart["values"]],
        "properties": settings | chart["values"] | {"global": {"type": "object"}},
    }
    return json.dumps(tidied(root, definitions), indent=1) + "\n"


if __name__ == "__main__":
    TARGET.write_text(values_schema())
