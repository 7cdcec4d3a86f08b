"""The `kvferry` command. Each subcommand imports what it needs, so that `--help` and mistakes are quick."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kvferry.cluster.config import AppSettings
from kvferry.deployments import flags
from kvferry.deployments.access import VARIABLE
from kvferry.deployments.bench import command as bench
from kvferry.deployments.logs import log_to_stderr
from kvferry.deployments.serve_file import ServeFile
from kvferry.engine.errors import ConfigError, InvalidRequest
from kvferry.engine.settings import EngineSettings
from kvferry.engine.sizes import parse_size


def main(arguments: Sequence[str] | None = None) -> int:
    parser, commands = _parsers()
    args, unknown = parser.parse_known_args(flags.respelled(sys.argv[1:] if arguments is None else arguments))
    if unknown:
        commands[args.command].error(flags.complaint(commands[args.command], unknown))
    log_to_stderr()
    try:
        return int(args.run(args, flags.given(args, EngineSettings.model_fields)))
    except (ConfigError, InvalidRequest) as error:
        print(f"kvferry: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="kvferry", description="A language-model server on Ray Serve.")
    parser.add_argument("--version", action="version", version=version("kvferry"))
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {}
    for name, run, purpose in (
        ("serve", _serve, "serve a model over the OpenAI API and gRPC"),
        ("chat", _chat, "talk to a server over gRPC"),
        ("batch", _batch, "answer an OpenAI batch file, with no server"),
        ("plan", _plan, "show a model's memory needs and capacity, from its config alone"),
        ("doctor", _doctor, "show versions and devices, and test every back end"),
        ("bench", bench.run, "measure latency and throughput, in process or of a server"),
    ):
        commands[name] = subparsers.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
        )
        commands[name].set_defaults(run=run)
    serve, target = commands["serve"], "a Hugging Face name, a folder or a .yaml file"
    commands["plan"].add_argument("target", metavar="MODEL|CONFIG", help=target)
    serve.add_argument("target", nargs="?", metavar="MODEL|CONFIG", help=target)
    serve.add_argument("--model", metavar="MODEL|CONFIG", help="the same, as a flag")
    serve.add_argument("--host", help="default: 127.0.0.1")
    serve.add_argument("--port", type=int, help="default: 8000")
    serve.add_argument("--grpc-port", type=int, metavar="PORT", help="default: 9000; 0 takes any free one")
    serve.add_argument("--api-key", metavar="KEY", help=f"require this key; {VARIABLE} keeps it out of process lists")
    serve.add_argument(
        "--shutdown-grace-s", "--shutdown-timeout", metavar="SECONDS", help="for open requests to end; default: 120"
    )
    serve.add_argument("--served-model-name", nargs="+", metavar="NAME", help="in the API; replies give the first")
    serve.add_argument("--data-parallel-size", "-dp", type=int, metavar="N", help="a fixed number of replicas")
    serve.add_argument(
        "--allow-runtime-lora-updating",
        action="store_true",
        default=os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true") or None,
        help="let clients load and unload adapters",
    )
    serve.add_argument("--min-replicas", type=int, metavar="N", help="of each pool")
    serve.add_argument("--max-replicas", type=int, metavar="N", help="of each pool")
    commands["plan"].add_argument("--gpu-memory", type=_size, metavar="SIZE", help="of each GPU, such as 80GiB")
    commands["doctor"].add_argument("model", nargs="?", metavar="MODEL", help="test at this model's shape")
    commands["doctor"].add_argument("--json", action="store_true", help="print the report as JSON")
    bench.add_arguments(commands["bench"])
    chat, batch = commands["chat"], commands["batch"]
    chat.add_argument("prompt", nargs="?", metavar="PROMPT", help="without one, each line of input is a turn")
    chat.add_argument("--target", default="127.0.0.1:9000", metavar="HOST:PORT", help="default: %(default)s")
    chat.add_argument("--api-key", metavar="KEY", help=f"default: {VARIABLE}")
    chat.add_argument("--system", metavar="TEXT", help="a system message")
    chat.add_argument("--temperature", type=float, default=0.7, help="default: %(default)s")
    chat.add_argument("--max-tokens", type=int, metavar="N", help="of each reply")
    batch.add_argument("source", type=Path, metavar="IN.jsonl")
    batch.add_argument("output", type=Path, metavar="OUT.jsonl", help="lines that it already answers are skipped")
    batch.add_argument("--model", dest="target", required=True, metavar="MODEL|CONFIG", help="as for serve")
    batch.add_argument("--served-model-name", metavar="NAME", help="the model's name in the file")
    flags.add_telemetry_flags(serve)
    for command in (serve, batch):
        flags.add_application_flags(command)
    for command in commands.values():
        if command is not chat:
            flags.add_engine_flags(command)
    return parser, commands


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _serve_file(args: argparse.Namespace, engine: dict[str, Any]) -> ServeFile:
    file = ServeFile.of(args.target)
    file.override(engine, flags.pool_settings(args))
    file.args |= flags.application_settings(args) | flags.given(args, ["shutdown_grace_s"])
    return file


def _serve(args: argparse.Namespace, engine: dict[str, Any]) -> int:
    from kvferry.deployments.commands.launcher import launch

    if args.target and args.model:
        raise ConfigError(f"Both '{args.target}' and --model '{args.model}' name a model. Give one.")
    args.target = args.target or args.model
    if not args.target and len(args.served_model_name or ()) > 1:  # the list of names has taken it
        args.target = args.served_model_name.pop()
    if not args.target:
        raise ConfigError("There is no model to serve. Give one, as in `kvferry serve MODEL`.")
    file = _serve_file(args, engine)
    port = file.http_options.get("port", 8000) if args.port is None else args.port
    grpc_port = file.grpc_options.get("port", 9000) if args.grpc_port is None else args.grpc_port
    if args.api_key is not None:
        if not args.api_key.strip():
            raise ConfigError("--api-key is empty. Give a key, or leave the flag out.")
        os.environ[VARIABLE] = args.api_key
    return launch(file, args.host or file.http_options.get("host", "127.0.0.1"), port, grpc_port)


def _chat(args: argparse.Namespace, _: dict[str, Any]) -> int:
    from kvferry.deployments.commands.chat import run_chat

    return run_chat(args)


def _batch(args: argparse.Namespace, engine: dict[str, Any]) -> int:
    settings = AppSettings.parse(_serve_file(args, engine).args)
    from kvferry.deployments.commands.batch import run_batch

    return run_batch(args.source, args.output, settings)


def _doctor(args: argparse.Namespace, engine: dict[str, Any]) -> int:
    from kvferry.deployments.commands.doctor import run_doctor

    return run_doctor(args.model, EngineSettings.parse(engine), args.json)


def _plan(args: argparse.Namespace, engine: dict[str, Any]) -> int:
    settings = AppSettings.parse(_serve_file(args, engine).args)
    from kvferry.deployments.commands.plan import print_plan

    return print_plan(settings, args.gpu_memory)
