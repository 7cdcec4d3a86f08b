"""The arguments and output of `kvferry bench`."""

import argparse
import json
import sys
from typing import Any

from kvferry.deployments.bench.report import format_figures, summarize
from kvferry.deployments.bench.workloads import (
    DEFAULT_VOCAB_SIZE,
    WORKLOADS,
    BenchError,
    Generate,
    measure,
    select_workloads,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add everything but the engine's flags."""
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help=f"default: {DEFAULT_MODEL}, or with --url the server's first model"
    )
    parser.add_argument("--url", help="measure this OpenAI-compatible server, not an engine in this process")
    parser.add_argument("--api-key", help="the server's key")
    add_workload_arguments(parser)
    parser.add_argument(
        "--vocab-size",
        type=_positive,
        default=DEFAULT_VOCAB_SIZE,
        metavar="N",
        help="prompts use token ids below this (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say what to measure, and how often."""
    parser.add_argument(
        "--workloads",
        nargs="+",
        default=list(WORKLOADS),
        metavar="NAME",
        help=f"any of {', '.join(WORKLOADS)} (default: all)",
    )
    parser.add_argument(
        "--rounds", type=_positive, default=3, metavar="N", help="report the median of N rounds (default: %(default)s)"
    )


def run(args: argparse.Namespace, engine_settings: dict[str, Any]) -> int:
    """Print the figures to stdout and progress to stderr. Returns the exit status."""
    try:
        workloads = select_workloads(args.workloads)
        model, generate, vocab_size = _open_target(args, engine_settings)
        rounds = []
        for timed in measure(generate, workloads, args.rounds, vocab_size):
            print(f"{timed.workload.name}: {timed.tokens_per_second:.1f} tokens/s", file=sys.stderr)
            rounds.append(timed)
    except BenchError as error:
        print(f"kvferry bench: {error}", file=sys.stderr)
        return 1
    figures = summarize(rounds)
    if args.json:
        print(json.dumps({"model": model, "url": args.url, "workloads": figures}, indent=2))
    else:
        print(f"{model}, {f'at {args.url}' if args.url else 'in process'}\n\n{format_figures(figures)}")
    return 0


def _open_target(args: argparse.Namespace, engine_settings: dict[str, Any]) -> tuple[str, Generate, int]:
    """The model's name, the way to generate, and the bound on token ids. Imports are late: the engine's is slow."""
    if args.url is None:
        if args.api_key:
            raise BenchError("--api-key is for a server. Add --url, or leave it out.")
        from kvferry.deployments.bench.in_process import InProcessTarget

        engine = InProcessTarget(args.model or DEFAULT_MODEL, engine_settings)
        return engine.model, engine.generate, min(args.vocab_size, engine.vocab_size)

    if engine_settings:
        flags = ", ".join("--" + key.replace("_", "-") for key in engine_settings)
        raise BenchError(f"{flags} can't change a running server. Give engine flags to `kvferry serve`, or drop --url.")
    from kvferry.deployments.bench.served import ServedTarget

    server = ServedTarget(args.url, args.model, args.api_key)
    return server.model, server.generate, args.vocab_size


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)
