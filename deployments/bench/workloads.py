"""The reference workloads and the loop that times them. Standard library only: the peers' drivers import it."""

import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

# Prompts use ids that nearly every model has, so that a server need not tell its vocabulary.
DEFAULT_VOCAB_SIZE = 32_000


class BenchError(Exception):
    """The benchmark can't give a true figure. The message says why, and what to do."""


@dataclass(frozen=True)
class Workload:
    """Requests that are all sent at once."""

    name: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0  # a prefix of every prompt, sent once before the clock starts


@dataclass(frozen=True)
class Completion:
    """What one request yielded. Times are seconds since it was sent."""

    output_tokens: int
    first_token_s: float
    finished_s: float


@dataclass(frozen=True)
class Round:
    """One timed run of a workload."""

    workload: Workload
    wall_s: float
    completions: list[Completion]

    @property
    def tokens_per_second(self) -> float:
        return sum(completion.output_tokens for completion in self.completions) / self.wall_s


# Sends all prompts at once, greedy and past end-of-sequence, for this many tokens each.
Generate = Callable[[list[list[int]], int], list[Completion]]

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", requests=1, prompt_tokens=32, output_tokens=128),
        Workload("batch8", requests=8, prompt_tokens=32, output_tokens=128),
        Workload("batch32", requests=32, prompt_tokens=128, output_tokens=128),
        Workload("long", requests=1, prompt_tokens=1024, output_tokens=16),
        Workload("prefix", requests=16, prompt_tokens=32, output_tokens=32, shared_tokens=1024),
    )
}

# Engines compile and allocate on first use, differently for a batch and a lone sequence.
_WARM_UP = (
    Workload("warm-up", requests=8, prompt_tokens=64, output_tokens=8),
    Workload("warm-up", requests=1, prompt_tokens=32, output_tokens=8),
)


def select_workloads(names: Iterable[str]) -> list[Workload]:
    """Look up workloads by name. An entry may hold several names, with commas between."""
    chosen = dict.fromkeys(name.strip() for entry in names for name in entry.split(","))
    for name in chosen:
        if name not in WORKLOADS:
            raise BenchError(f"There is no workload named {name!r}. Choose from {', '.join(WORKLOADS)}.")
    return [WORKLOADS[name] for name in chosen]


def measure(
    generate: Generate, workloads: list[Workload], rounds: int, vocab_size: int = DEFAULT_VOCAB_SIZE
) -> Iterator[Round]:
    """Warm up, then yield each round as it ends. Workloads take turns, so that a slow spell doesn't hit just one."""
    for workload in _WARM_UP:
        _run_round(generate, workload, vocab_size)
    for _ in range(rounds):
        for workload in workloads:
            yield _run_round(generate, workload, vocab_size)


def _run_round(generate: Generate, workload: Workload, vocab_size: int) -> Round:
    shared = _random_tokens(workload.shared_tokens, vocab_size)
    prompts = [shared + _random_tokens(workload.prompt_tokens, vocab_size) for _ in range(workload.requests)]
    if shared:
        generate([shared], 1)
    start = time.perf_counter()
    completions = generate(prompts, workload.output_tokens)
    wall_s = time.perf_counter() - start
    _check_lengths(workload, completions)
    return Round(workload, wall_s, completions)


def _random_tokens(count: int, vocab_size: int) -> list[int]:
    # Seeded by the system on each call: a server's prefix cache outlives a run. Low ids are often control tokens.
    return random.Random().choices(range(vocab_size // 32, vocab_size), k=count)


def _check_lengths(workload: Workload, completions: list[Completion]) -> None:
    if len(completions) != workload.requests:
        raise BenchError(f"{workload.name}: {workload.requests} requests got {len(completions)} answers.")
    for completion in completions:
        if completion.output_tokens != workload.output_tokens:
            context = workload.shared_tokens + workload.prompt_tokens + workload.output_tokens
            raise BenchError(
                f"{workload.name}: a request yielded {completion.output_tokens} tokens instead of "
                f"{workload.output_tokens}, so the figure would be false. The engine must honour ignore_eos and "
                f"allow a context of {context:,} tokens: raise max_model_len, or choose other --workloads."
            )
