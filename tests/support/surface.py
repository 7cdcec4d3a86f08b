"""Describes what kvferry offers to programs, as lists of facts. A release's facts must stay true."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
from importlib import metadata

import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvferry.deployments import cli
from kvferry.deployments.grpc import inference_pb2
from support.internals import AppSettings
from support.servers import ROOT

ASKED = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2, "echo": True, "logprobs": 0},
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 2,
        "logprobs": True,
        "top_logprobs": 1,
    },
    "/v1/embeddings": {"input": "Hi"},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}


def resolve(name):
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def members(owner):
    """A class's public attributes, or a typed dict's keys."""
    own = [each for each in owner.__mro__ if each.__module__.startswith("kvferry")]
    names = {name for each in own for name in (*vars(each), *inspect.get_annotations(each))}
    return sorted(name for name in names if not name.startswith(("_", "model_")) or name in ("__enter__", "__aenter__"))


def signature(function):
    """How it may be called: what goes by position, what by name, and what can't be left out."""
    given = inspect.signature(function).parameters.values()
    named = [each for each in given if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {
        "positions": [each.name for each in named if each.kind != each.KEYWORD_ONLY],
        "keywords": [each.name for each in named if each.kind == each.KEYWORD_ONLY],
        "required": [each.name for each in named if each.default is each.empty],
        "more": any(each.kind == each.VAR_KEYWORD for each in given),
    }


def describe_name(name):
    """The object, and each of its methods."""
    found = resolve(name)
    if not inspect.isclass(found):
        return {name: {"signature": signature(found)}}
    facts = {"members": members(found), "abstract": sorted(getattr(found, "__abstractmethods__", ()))}
    if not issubclass(found, dict) and (dataclasses.is_dataclass(found) or not issubclass(found, Exception)):
        facts["signature"] = signature(found)
    methods = [each for each in facts["members"] if inspect.isfunction(getattr(found, each, None))]
    return {name: facts} | {f"{name}.{each}": {"signature": signature(getattr(found, each))} for each in methods}


def flags():
    def usage(*command):
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
            cli.main([*command, "--help"])
        return out.getvalue()

    def options(text):
        lines = re.findall(r"^  (-.*?)(?:  |$)", text, re.M)
        return [flag for line in lines for flag in re.findall(r"(?:^|, )(--?[\w-]+)", line)]

    commands = re.search(r"\{([\w,-]+)\}", usage())[1].split(",")
    scripts = [each.name for each in metadata.distribution("kvferry").entry_points]
    extras = metadata.metadata("kvferry").get_all("Provides-Extra")
    facts = [f"{command} {flag}" for command in commands for flag in options(usage(command))]
    return [*options(usage()), *facts, *(f"script {each}" for each in scripts), *(f"extra {each}" for each in extras)]


def schema_keys(schema, whole=None, path=""):
    """Each key that a JSON schema allows, and each value that it lists."""
    whole = whole or schema
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        target = whole
        for part in schema["$ref"].split("/")[1:]:
            target = target[part]
        yield from schema_keys(target, whole, path)
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path} = {value}"
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from schema_keys(inner, whole, f"{path}.{key}")
    for inner in (
        schema.get("additionalProperties"),
        schema.get("items"),
        *schema.get("patternProperties", {}).values(),
    ):
        yield from schema_keys(inner, whole, f"{path}.*")
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from schema_keys(inner, whole, path)


def value_keys(value, path=""):
    if isinstance(value, list):
        for each in value:
            yield from value_keys(each, f"{path}.*")
    elif isinstance(value, dict) and not path.endswith("logprobs.top_logprobs.*"):  # those keys are tokens
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from value_keys(inner, f"{path}.{key}")


def config_keys():
    return list(schema_keys(AppSettings.model_json_schema()))


def chart_values():
    chart = ROOT / "helm" / "kvferry"
    schema, defaults = json.loads((chart / "values.schema.json").read_text()), (chart / "values.yaml").read_text()
    return [*schema_keys(schema), *value_keys(yaml.safe_load(defaults))]


def proto():
    file, facts = inference_pb2.DESCRIPTOR, []
    for field in (field for message in file.message_types_by_name.values() for field in message.fields):
        kind = field.message_type or field.enum_type
        shape = "repeated" if field.is_repeated else "optional" if field.has_presence else "plain"
        facts.append(f"{field.full_name} = {field.number}: {shape} {kind.full_name if kind else field.type}")
    facts += [f"{each.name} = {each.number}" for enum in file.enum_types_by_name.values() for each in enum.values]
    for method in (method for service in file.services_by_name.values() for method in service.methods):
        reply = f"{'stream ' * method.server_streaming}{method.output_type.name}"
        facts.append(f"{method.full_name}({method.input_type.name}) -> {reply}")
    return facts


def routes(server):
    """With the fields that each takes, and those of a real reply."""
    api, facts = server.http.get("/openapi.json").raise_for_status().json(), []
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
            facts += [f"{method} {path}", *schema_keys(body, api, f"{path} takes ")]
    replies = {path: server.http.post(path, json=body) for path, body in ASKED.items()}
    replies |= {path: server.http.get(path) for path in ("/v1/models", "/version", "/health", "/v1/cluster")}
    for path, reply in replies.items():
        facts += value_keys(reply.raise_for_status().json(), f"{path} gives ")
    return [*facts, *value_keys(server.http.post("/tokenize", json={}).json(), "an error gives ")]


def metrics(server):
    families = list(text_string_to_metric_families(server.http.get("/metrics").raise_for_status().text))
    samples = (sample for family in families for sample in family.samples)
    labelled = [f"{sample.name} {label}={value}" for sample in samples for label, value in sample.labels.items()]
    return [*(f"{family.type} {family.name}" for family in families), *labelled]


WITHOUT_A_SERVER = {"flags": flags, "config_keys": config_keys, "chart_values": chart_values, "proto": proto}
WITH_A_SERVER = {"routes": routes, "metrics": metrics}
