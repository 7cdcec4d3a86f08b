"""The agent workload: conversations that grow over one long system prompt, on each protocol."""

import json
import random
import sys
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from kvferry.deployments.bench.agent_protocols import PROTOCOLS, Conversation, Usage
from kvferry.deployments.bench.report import markdown_table
from kvferry.deployments.bench.workloads import BenchError

if TYPE_CHECKING:  # it needs more than the standard library
    from kvferry.deployments.bench.served import ServedTarget, Streamed

NAME = "agent"
CONVERSATIONS, TURNS = 8, 10
SYSTEM_TOKENS, TURN_TOKENS, OUTPUT_TOKENS = 2000, 64, 32
# Each is one token in the usual vocabularies.
WORDS = (
    "time",
    "year",
    "way",
    "day",
    "world",
    "life",
    "hand",
    "part",
    "place",
    "work",
    "case",
    "point",
    "file",
    "line",
)


class Turn(NamedTuple):
    usage: Usage
    earlier_tokens: int  # the prompt of the turn before it
    first_token_s: float
    finished_s: float


class AgentFigures(TypedDict):
    """One protocol's result, as `--json` prints it."""

    cache_hits: float  # the share of the prompt tokens that an earlier turn had
    tokens_per_second: float  # the median of `rounds`; prefill is included
    rounds: list[float]
    first_token_ms: float  # the median
    prompt_tokens: int  # of all the turns of all rounds


def measure(server: "ServedTarget", rounds: int) -> dict[str, AgentFigures]:
    _run_round(server, turns=1, system_tokens=TURN_TOKENS)  # a warm-up, which also starts the response store
    results = []
    for _ in range(rounds):
        results.append(_run_round(server, TURNS, SYSTEM_TOKENS))
        rates = ", ".join(f"{name} {_rate(steps):.1f}" for name, steps in results[-1].items())
        print(f"{NAME}: {rates} tokens/s", file=sys.stderr)
    return {name: _figures([result[name] for result in results]) for name in PROTOCOLS}


def format_figures(figures: dict[str, AgentFigures]) -> str:
    header = ["Agent's protocol", "Cache hits", "Tokens/s", "Of chat's", "First token, ms"]
    rows = [
        [
            name,
            f"{result['cache_hits']:.1%}",
            f"{result['tokens_per_second']:.1f}",
            f"{result['tokens_per_second'] / figures['chat']['tokens_per_second']:.1%}",
            f"{result['first_token_ms']:,.0f}",
        ]
        for name, result in figures.items()
    ]
    return markdown_table(header, rows)


def _run_round(server: "ServedTarget", turns: int, system_tokens: int) -> dict[str, list[list[Turn]]]:
    """By protocol, turn and conversation. The protocols take turns, so that a slow spell doesn't hit just one."""
    systems = {name: _text(system_tokens) for name in PROTOCOLS}
    conversations = {name: [kind(systems[name]) for _ in range(CONVERSATIONS)] for name, kind in PROTOCOLS.items()}
    steps: dict[str, list[list[Turn]]] = {name: [] for name in PROTOCOLS}
    for _ in range(turns):
        for name in random.sample(list(PROTOCOLS), len(PROTOCOLS)):
            earlier = [turn.usage.prompt_tokens for turn in steps[name][-1]] if steps[name] else [0] * CONVERSATIONS
            steps[name].append(_take_turn(server, conversations[name], earlier))
    return steps


def _take_turn(server: "ServedTarget", conversations: Sequence[Conversation], earlier: list[int]) -> list[Turn]:
    # In a new order each time: in a fixed one, even a router that ignores the cache would keep each on its replica.
    order = random.sample(range(len(conversations)), len(conversations))
    bodies = [conversations[number].ask(_text(TURN_TOKENS), OUTPUT_TOKENS) for number in order]
    streams = server.stream_all(conversations[0].path, bodies, conversations[0].token_mark)
    return [
        Turn(_usage(conversations[number], stream), earlier[number], stream.first_token_s, stream.finished_s)
        for number, stream in sorted(zip(order, streams, strict=True))
    ]


def _usage(conversation: Conversation, stream: "Streamed") -> Usage:
    try:
        lines = [line for line in stream.raw.splitlines() if line.startswith(b"data: {")]
        usage = conversation.hear([json.loads(line.removeprefix(b"data: ")) for line in lines])
    except (ValueError, LookupError, TypeError):
        ending = stream.raw[-300:].decode(errors="replace").strip()
        message = f"A stream from {conversation.path} doesn't count its cached tokens, or failed. It ends: {ending}"
        raise BenchError(message) from None
    if usage.output_tokens != OUTPUT_TOKENS:
        raise BenchError(
            f"{NAME}: {conversation.path} yielded {usage.output_tokens} tokens instead of {OUTPUT_TOKENS}, "
            "so the figure would be false. The server must honour ignore_eos and allow a context of 4,096 tokens."
        )
    return usage


def _text(tokens: int) -> str:
    """Seeded by the system: a server's prefix cache outlives a run."""
    return " ".join(random.Random().choices(WORDS, k=tokens))


def _rate(steps: list[list[Turn]]) -> float:
    seconds = sum(max(turn.finished_s for turn in step) for step in steps)
    return sum(turn.usage.output_tokens for step in steps for turn in step) / seconds


def _figures(rounds: list[list[list[Turn]]]) -> AgentFigures:
    turns = [turn for steps in rounds for step in steps for turn in step]
    hits = sum(min(turn.usage.cached_tokens, turn.earlier_tokens) for turn in turns)
    rates = [round(_rate(steps), 3) for steps in rounds]
    return AgentFigures(
        cache_hits=round(hits / sum(turn.earlier_tokens for turn in turns), 4),
        tokens_per_second=median(rates),
        rounds=rates,
        first_token_ms=round(median(turn.first_token_s for turn in turns) * 1e3, 3),
        prompt_tokens=sum(turn.usage.prompt_tokens for turn in turns),
    )
