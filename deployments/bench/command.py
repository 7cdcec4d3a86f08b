"""The arguments and output of `kvferry bench`."""

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Sequence
from typing import Any

from kvferry.deployments.bench import agent
from kvferry.deployments.bench.report import Figures, format_figures, summarize
from kvferry.deployments.bench.workloads import (
    ALL_WORKLOADS,
    DEFAULT_RATE,
    DEFAULT_VOCAB_SIZE,
    GPU_WORKLOADS,
    LATENCY_WORKLOADS,
    WORKLOADS,
    BenchError,
    Generate,
    Workload,
    checked_names,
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
    add_workload_arguments(parser, [*GPU_WORKLOADS, agent.NAME])
    parser.add_argument(
        "--vocab-size",
        type=_positive,
        default=DEFAULT_VOCAB_SIZE,
        metavar="N",
        help="prompts use token ids below this (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def add_workload_arguments(parser: argparse.ArgumentParser, more: Sequence[str] = ()) -> None:
    """Add the flags that say what to measure, and how often. `more` are workloads that run only if they are named."""
    parser.add_argument(
        "--workloads",
        nargs="+",
        default=list(WORKLOADS),
        metavar="NAME",
        help=f"any of {', '.join([*WORKLOADS, *LATENCY_WORKLOADS, *more])} (default: {' '.join(WORKLOADS)})",
    )
    parser.add_argument(
        "--request-rate",
        type=_rate,
        default=DEFAULT_RATE,
        metavar="N",
        help="requests a second in the steady workload (default: %(default)s)",
    )
    parser.add_argument(
        "--rounds", type=_positive, default=3, metavar="N", help="report the median of N rounds (default: %(default)s)"
    )


def run(args: argparse.Namespace, engine_settings: dict[str, Any]) -> int:
    """Print the figures to stdout and progress to stderr. Returns the exit status."""
    try:
        report = _measure(args, engine_settings)
    except BenchError as error:
        print(f"kvferry bench: {error}", file=sys.stderr)
        return 1
    if args.json:
        print(json.dumps(report, indent=2))
        return 0
    tables = [format_figures(report["workloads"])] if report["workloads"] else []
    tables += [agent.format_figures(report[agent.NAME])] if agent.NAME in report else []
    print(f"{report['model']}, {f'at {args.url}' if args.url else 'in process'}", *tables, sep="\n\n")
    return 0


def _measure(args: argparse.Namespace, engine_settings: dict[str, Any]) -> dict[str, Any]:
    """Imports are late: the engine's is slow."""
    names = checked_names(args.workloads, [*ALL_WORKLOADS, agent.NAME])
    workloads = select_workloads([name for name in names if name != agent.NAME], args.request_rate)
    if args.url is None:
        served = [name for name in names if name == agent.NAME or ALL_WORKLOADS[name].rate]
        if args.api_key or served:
            what = "--api-key" if args.api_key else f"The {served[0]} workload"
            raise BenchError(f"{what} is for a server. Add --url, or leave it out.")
        from kvferry.deployments.bench.in_process import InProcessTarget

        engine = InProcessTarget(args.model or DEFAULT_MODEL, engine_settings)
        figures = _time(engine.generate, workloads, args.rounds, min(args.vocab_size, engine.vocab_size))
        return {"model": engine.model, "url": None, "workloads": figures}

    if engine_settings:
        flags = ", ".join("--" + key.replace("_", "-") for key in engine_settings)
        raise BenchError(f"{flags} can't change a running server. Give engine flags to `kvferry serve`, or drop --url.")
    from kvferry.deployments.bench.served import ServedTarget

    server = ServedTarget(args.url, args.model, args.api_key)
    figures = _time(server.generate, workloads, args.rounds, args.vocab_size) if workloads else {}
    report = {"model": server.model, "url": args.url, "workloads": figures}
    return report | {agent.NAME: agent.measure(server, args.rounds)} if agent.NAME in names else report


def _time(generate: Generate, workloads: list[Workload], count: int, vocab_size: int) -> dict[str, Figures]:
    rounds = []
    for timed in measure(generate, workloads, count, vocab_size):
        print(f"{timed.workload.name}: {timed.tokens_per_second:.1f} tokens/s", file=sys.stderr)
        rounds.append(timed)
    return summarize(rounds)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")
