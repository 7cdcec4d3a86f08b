"""The reference workloads and the loop that times them. Standard library only: the peers' drivers import it."""

import random
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

# Prompts use ids that nearly every model has, so that a server need not tell its vocabulary.
DEFAULT_VOCAB_SIZE = 32_000
DEFAULT_RATE = 1.0


class BenchError(Exception):
    """The benchmark can't give a true figure. The message says why, and what to do."""


@dataclass(frozen=True)
class Workload:
    """Requests that are all sent at once, unless it has a `rate`."""

    name: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0  # a prefix of every prompt, sent once before the clock starts
    sampling: Mapping[str, float] = field(default_factory=dict, hash=False)  # by vLLM's names; greedy without any
    varied: bool = False  # its lengths vary as those of chats do, up to the two above
    rate: float | None = None  # requests a second, evenly spaced

    def lengths(self) -> list[tuple[int, int]]:
        """Each request's own prompt tokens and output tokens. They are the same in every run."""
        if not self.varied:
            return [(self.prompt_tokens, self.output_tokens)] * self.requests
        draw = random.Random(0).lognormvariate
        return [
            (min(self.prompt_tokens, int(draw(5, 0.9)) + 8), min(self.output_tokens, int(draw(4.3, 0.7)) + 4))
            for _ in range(self.requests)
        ]


@dataclass(frozen=True)
class Completion:
    """What one request yielded. Times are seconds since it was sent."""

    output_tokens: int
    first_token_s: float
    finished_s: float
    pauses_s: tuple[float, ...] = ()  # between one delivery of tokens and the next, where the caller sees them

    @classmethod
    def delivered(cls, output_tokens: int, times_s: Sequence[float]) -> "Completion":
        return cls(output_tokens, times_s[0], times_s[-1], tuple(later - before for before, later in pairwise(times_s)))


@dataclass(frozen=True)
class Round:
    """One timed run of a workload."""

    workload: Workload
    wall_s: float
    completions: list[Completion]

    @property
    def tokens_per_second(self) -> float:
        return sum(completion.output_tokens for completion in self.completions) / self.wall_s


# `generate(prompts, output_tokens)` sends all prompts at once, greedy and past end-of-sequence. For `GPU_WORKLOADS` it
# also has to take a list with each prompt's output tokens, and a workload's `sampling` as keywords. For a workload with
# a `rate`, it has to take that as a keyword too.
Generate = Callable[..., list[Completion]]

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

LATENCY_WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("long4k", requests=1, prompt_tokens=4096, output_tokens=16),
        Workload("steady", requests=16, prompt_tokens=128, output_tokens=64, rate=DEFAULT_RATE),
    )
}

# These load a GPU, and take minutes on a CPU.
_NUCLEUS = {"temperature": 0.7, "top_p": 0.95}
_PENALTY = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
GPU_WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("batch256", requests=256, prompt_tokens=32, output_tokens=96),
        Workload("long7k", requests=1, prompt_tokens=7000, output_tokens=16),
        Workload("prefix2k", requests=32, prompt_tokens=32, output_tokens=32, shared_tokens=2048),
        Workload("sampled", requests=128, prompt_tokens=16, output_tokens=64, sampling=_NUCLEUS),
        Workload("penalty", requests=128, prompt_tokens=16, output_tokens=64, sampling=_PENALTY),
        Workload("mixed", requests=256, prompt_tokens=2000, output_tokens=192, varied=True),
    )
}

ALL_WORKLOADS = WORKLOADS | LATENCY_WORKLOADS | GPU_WORKLOADS

# Engines compile and allocate on first use, differently for a batch and a lone sequence.
_WARM_UP = (
    Workload("warm-up", requests=8, prompt_tokens=64, output_tokens=8),
    Workload("warm-up", requests=1, prompt_tokens=32, output_tokens=8),
)


def select_workloads(names: Iterable[str], rate: float = DEFAULT_RATE) -> list[Workload]:
    """`rate` is for those that have one."""
    chosen = (ALL_WORKLOADS[name] for name in checked_names(names, ALL_WORKLOADS))
    return [replace(each, rate=rate) if each.rate else each for each in chosen]


def checked_names(entries: Iterable[str], known: Collection[str]) -> list[str]:
    """An entry may hold several names, with commas between."""
    chosen = dict.fromkeys(name.strip() for entry in entries for name in entry.split(","))
    for name in chosen:
        if name not in known:
            raise BenchError(f"There is no workload named {name!r}. Choose from {', '.join(known)}.")
    return list(chosen)


def each_output(output_tokens: int | list[int], prompts: int) -> list[int]:
    """What a `Generate` was asked for, by prompt."""
    return [output_tokens] * prompts if isinstance(output_tokens, int) else output_tokens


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
    lengths = workload.lengths()
    prompts = [shared + _random_tokens(own, vocab_size) for own, _ in lengths]
    outputs = [output for _, output in lengths] if workload.varied else workload.output_tokens
    if shared:
        generate([shared], 1)
    pacing = {"rate": workload.rate} if workload.rate else {}
    start = time.perf_counter()
    completions = generate(prompts, outputs, **workload.sampling, **pacing)
    wall_s = time.perf_counter() - start
    _check_lengths(workload, completions)
    return Round(workload, wall_s, completions)


def _random_tokens(count: int, vocab_size: int) -> list[int]:
    # Seeded by the system on each call: a server's prefix cache outlives a run. Low ids are often control tokens.
    return random.Random().choices(range(vocab_size // 32, vocab_size), k=count)


def _check_lengths(workload: Workload, completions: list[Completion]) -> None:
    if len(completions) != workload.requests:
        raise BenchError(f"{workload.name}: {workload.requests} requests got {len(completions)} answers.")
    for completion, (_, asked) in zip(completions, workload.lengths(), strict=True):
        if completion.output_tokens != asked:
            context = workload.shared_tokens + workload.prompt_tokens + workload.output_tokens
            raise BenchError(
                f"{workload.name}: a request yielded {completion.output_tokens} tokens instead of "
                f"{asked}, so the figure would be false. The engine must honour ignore_eos and "
                f"allow a context of {context:,} tokens: raise max_model_len, or choose other --workloads."
            )
