"""Turns timed rounds into figures, and figures into a table. Standard library only: the peers' drivers import it."""

import math
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Literal, TypedDict

from kvferry.deployments.bench.workloads import Round, Workload


class Latency(TypedDict):
    """Milliseconds, over the requests of all rounds."""

    median: float
    p99: float  # by nearest rank, so of fewer than 100 it is the largest
    max: float


class Figures(TypedDict):
    """One workload's result, as `--json` prints it."""

    requests: int
    prompt_tokens: int
    shared_tokens: int
    output_tokens: int
    tokens_per_second: float  # the median of `rounds`
    rounds: list[float]
    first_token_ms: Latency
    between_tokens_ms: Latency  # of each request's mean
    pause_ms: Latency | None  # of every wait for more tokens


LATENCIES: dict[Literal["first_token_ms", "between_tokens_ms", "pause_ms"], str] = {
    "first_token_ms": "First token, ms (p99)",
    "between_tokens_ms": "Between tokens, ms (p99)",
    "pause_ms": "Pause, ms (p99)",
}


def summarize(rounds: Iterable[Round]) -> dict[str, Figures]:
    """The figures of each workload, by name."""
    by_workload: dict[Workload, list[Round]] = {}
    for timed in rounds:
        by_workload.setdefault(timed.workload, []).append(timed)
    return {workload.name: _figures(workload, its_rounds) for workload, its_rounds in by_workload.items()}


def format_figures(figures: dict[str, Figures]) -> str:
    """A table with a row per workload."""
    header = ["Workload", "Tokens/s", "Slowest to fastest round", *LATENCIES.values()]
    rows = [
        [
            name,
            f"{result['tokens_per_second']:.1f}",
            f"{min(result['rounds']):.1f} to {max(result['rounds']):.1f}",
            *(format_latency(result[key]) for key in LATENCIES),
        ]
        for name, result in figures.items()
    ]
    return markdown_table(header, rows)


def format_latency(latency: Latency | None) -> str:
    return "{median:,.1f} ({p99:,.1f})".format(**latency) if latency else ""


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table that also lines up in a terminal: labels to the left, numbers to the right."""
    first, *others = (max(3, *map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in others)]
    return "\n".join(
        "| " + " | ".join([label.ljust(first), *map(str.rjust, cells, others)]) + " |"
        for label, *cells in (header, rule, *rows)
    )


def _figures(workload: Workload, rounds: list[Round]) -> Figures:
    speeds = [round(timed.tokens_per_second, 3) for timed in rounds]
    completions = [completion for timed in rounds for completion in timed.completions]
    # A request's mean gap, not each gap: a server may gather several tokens into one event.
    gaps = [(each.finished_s - each.first_token_s) / max(1, each.output_tokens - 1) for each in completions]
    pauses = [pause for each in completions for pause in each.pauses_s]
    return Figures(
        requests=workload.requests,
        prompt_tokens=workload.prompt_tokens,
        shared_tokens=workload.shared_tokens,
        output_tokens=workload.output_tokens,
        tokens_per_second=median(speeds),
        rounds=speeds,
        first_token_ms=_latency([each.first_token_s for each in completions]),
        between_tokens_ms=_latency(gaps),
        pause_ms=_latency(pauses) if pauses else None,
    )


def _latency(seconds: list[float]) -> Latency:
    ms = sorted(round(each * 1e3, 3) for each in seconds)
    return Latency(median=median(ms), p99=ms[math.ceil(0.99 * len(ms)) - 1], max=ms[-1])
