"""The command line's flags for settings, spelled as vLLM spells them."""

import argparse
import difflib
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.settings import EngineSettings

SHORT = {"tensor_parallel_size": "-tp", "quantization": "-q"}
APPLICATION_KEYS = ("pooling", "tool_call_format", "reasoning_format", "lora_modules", "allow_runtime_lora_updating")
TELEMETRY_KEYS = ("request_log", "otlp_traces_endpoint")
# These ask for what kvferry always does.
ALWAYS_ON = {
    "--enable-auto-tool-choice": "always on: a request's tool_choice defaults to auto",
    "--language-model-only": "always on: only the text model of a checkpoint is loaded",
}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Values stay text: `EngineSettings` parses and checks them."""
    group = parser.add_argument_group("engine settings")
    for name, field in EngineSettings.model_fields.items():
        flag, purpose = "--" + name.replace("_", "-"), (field.description or "").replace("`", "")
        if field.annotation is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=purpose)
        else:
            group.add_argument(flag, *([SHORT[name]] if name in SHORT else []), metavar="X", help=purpose)


def add_application_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pooling", metavar="X", help="of embeddings: auto (as the model says), mean or last")
    parser.add_argument("--chat-template", metavar="FILE|TEXT", help="a Jinja template, in place of the model's")
    for part in ("tool-call", "reasoning"):
        purpose = "default: the one that the chat template shows"
        parser.add_argument(f"--{part}-format", f"--{part}-parser", metavar="NAME", help=purpose)
    parser.add_argument("--lora-modules", nargs="+", action="extend", metavar="NAME=PATH", help="adapters to serve")
    parser.add_argument("--scheduling-policy", choices=["fcfs", "priority"], help="a request's priority always counts")
    for flag, purpose in ALWAYS_ON.items():
        parser.add_argument(flag, action="store_true", help=purpose)


def add_telemetry_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--request-log", metavar="X", help="the line for each request: text (default), json or none")
    parser.add_argument("--otlp-traces-endpoint", metavar="URL", help="send OpenTelemetry spans to this collector")


def given(args: argparse.Namespace, keys: Iterable[str]) -> dict[str, Any]:
    """The values of those of the flags that were used."""
    return {key: value for key in keys if (value := getattr(args, key, None)) is not None}


def application_settings(args: argparse.Namespace) -> dict[str, Any]:
    settings = given(args, ("served_model_name", "chat_template", *APPLICATION_KEYS, *TELEMETRY_KEYS))
    template = settings.get("chat_template", "")
    # A bare word may name one of the model's own templates.
    if "{" not in template and ({".", "/"} & set(template) or Path(template).is_file()):
        try:
            settings["chat_template"] = Path(template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(f"Can't read the chat template {template} ({error}). Give a UTF-8 file.") from None
    return settings


def pool_settings(args: argparse.Namespace) -> dict[str, Any]:
    bounds = given(args, ("min_replicas", "max_replicas"))
    if (replicas := getattr(args, "data_parallel_size", None)) is None:
        return bounds
    if bounds:
        raise ConfigError("--data-parallel-size fixes the number of replicas. Drop it, or the bounds on replicas.")
    return {"min_replicas": replicas, "max_replicas": replicas}


def respelled(arguments: Sequence[str]) -> list[str]:
    """`--a_b` becomes `--a-b`, and each `--a.b.c VALUE` goes into one `--a JSON`."""
    plain: list[str] = []
    nested: dict[str, Any] = {}
    words = iter(arguments)
    for word in words:
        name, equals, value = word.partition("=")
        flag, *path = name.split(".")
        if word == "--":
            plain += [word, *words]
        elif not word.startswith("--") or " " in name:
            plain.append(word)
        elif not path:
            plain.append(flag.replace("_", "-") + equals + value)
        else:
            _put(nested, [flag.replace("_", "-"), *path], value if equals else next(words, ""))
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in nested.items()]


def _put(nested: dict[str, Any], path: list[str], value: Any) -> None:
    for key in path[:-1]:
        if not isinstance(nested.get(key), dict):
            nested[key] = {}
        nested = nested[key]
    with suppress(ValueError):
        value = json.loads(value)
    nested[path[-1]] = value


def complaint(parser: argparse.ArgumentParser, unknown: list[str]) -> str:
    """About all the unknown flags at once. The other words are taken for their values."""
    known = {word.rstrip(",") for word in parser.format_help().split() if word.startswith("--")}
    flags = [word.partition("=")[0] for word in unknown if re.match(r"--?[A-Za-z]", word)]
    lines = []
    for flag in dict.fromkeys(flags):
        nearest = difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
        remedy = f"Did you mean '{nearest[0]}'?" if nearest else "Leave it out."
        lines.append(f"there is no option '{flag}'. {remedy}")
    return "\n".join(lines) or f"there are too many arguments: {' '.join(unknown)}"
