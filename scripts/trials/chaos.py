"""Run seeded, resumable streams while killing, freezing and draining at random, and compare them with calm ones."""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import psutil

from trials import faults
from trials.client import Client, Json, wait_for
from trials.resuming import RESPONSES, ResumedStream
from trials.servers import served

Call = tuple[str, Json]  # a route, and a body
Fault = tuple[str, str]  # an action, and a kind of process

DISTINCT_REQUESTS = 60
DROPPED_SHARE = 0.1  # of streams, which lose their connection once
DOUBLED_SHARE = 0.3  # of faults, which come with a second
TINY_FAMILY = "qwen3.5-moe"  # a hybrid with experts
# It has the signs of the Hermes format, and is short because each byte is a token.
TINY_TEMPLATE = (
    '{% for tool in tools or [] %}<tool_call>{"name": "{{ tool.function.name }}"}{% endfor %}{{ messages[0].content }}:'
)
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["north", "south", 7]}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
TOOL = {"name": "go", "parameters": SCHEMA, "strict": True}


def make_call(number: int, opening: str, chance: random.Random) -> Call:
    text = f"{opening}. Story {number}"
    body: Json = {"seed": number, "presence_penalty": chance.choice([0, 0.5])}
    chat = body | {"messages": [{"role": "user", "content": text}], "max_tokens": 96}
    required = {"tool_choice": "required", "parallel_tool_calls": False}
    match number % 10:
        case 0:
            return "/v1/chat/completions", chat | required | {"tools": [{"type": "function", "function": TOOL}]}
        case 1:
            form = {"type": "json_schema", "json_schema": {"name": "way", "schema": SCHEMA}}
            return "/v1/chat/completions", chat | {"response_format": form, "logprobs": True}
        case 2:
            return RESPONSES, body | {"input": text, "max_output_tokens": chance.randrange(16, 32), "ignore_eos": True}
        case 3 if number % 20 == 3:
            tools = [{"type": "function"} | TOOL]
            return RESPONSES, body | required | {"input": text, "tools": tools, "max_output_tokens": 96}
    body |= {"prompt": text, "max_tokens": chance.randrange(8, 24), "logprobs": 0}
    return "/v1/completions", body | {"n": chance.choice([1, 1, 1, 2]), "stop": chance.choice([[], ["e"]])}


def make_calls(chance: random.Random) -> list[Call]:
    openings = [" ".join(str(chance.randrange(100)) for _ in range(length)) for length in (1, 10, 30)]
    return [make_call(number, chance.choice(openings), chance) for number in range(DISTINCT_REQUESTS)]


def every_fault(has_ranks: bool) -> list[Fault]:
    kinds = (*faults.KINDS, "rank") if has_ranks else faults.KINDS
    local = [(action, kind) for kind in kinds for action in ("kill", "freeze")]
    return [("drain", "engine"), *local, *(("silence", kind) for kind in faults.OBSERVED)]


def shuffled_rounds(choices: list[Fault], chance: random.Random) -> Iterator[list[Fault]]:
    """Each fault in turn, so that a run sees them all. The first round is the worst that a stream must survive."""
    yield [("kill", "engine"), ("kill", "ingress"), ("kill", "proxy")]
    while True:
        for fault in chance.sample(choices, len(choices)):
            yield [fault, chance.choice(choices)] if chance.random() < DOUBLED_SHARE else [fault]


@dataclass
class Tally:
    streams: int = 0
    lost: Counter[str] = field(default_factory=Counter)  # by error
    altered: list[tuple[Json, Json]] = field(default_factory=list)  # what was expected, and what came
    reconnected: int = 0
    pauses: list[float] = field(default_factory=list)
    struck: Counter[Fault] = field(default_factory=Counter)
    together: int = 0  # rounds that struck several processes
    leaked: int | None = None  # blocks and slots; None if the replicas never came to rest
    survivors: int = 0  # of the processes that were struck

    @property
    def is_clean(self) -> bool:
        return not (self.lost or self.altered or self.survivors) and self.leaked == 0

    def add(self, stream: ResumedStream, expected: Json) -> None:
        self.streams += 1
        self.reconnected += stream.connections > 1
        self.pauses.append(stream.longest_pause)
        if stream.error:
            self.lost[stream.error] += 1
        elif (result := stream.result()) != expected:
            self.altered.append((expected, result))


class Chaos:
    """On a server that has two of every kind of replica, and is a child of this process."""

    def __init__(self, server: Client, seed: int, at_once: int) -> None:
        self._server, self._seed, self._at_once = server, seed, at_once
        self._calls = make_calls(random.Random(seed))
        self._victims: list[psutil.Process] = []
        self._counting, self._done = threading.Lock(), threading.Event()
        self.tally = Tally()

    def run(self, streams: int, rounds: Iterator[list[Fault]], interval: float) -> Tally:
        """Until that many streams have ended, or the rounds have."""
        wait_for(lambda: faults.is_whole(self._server), "two of every replica")
        with ThreadPoolExecutor(self._at_once + 1) as threads:
            calm = list(threads.map(lambda call: ResumedStream(self._server.url, *call).run(), self._calls))
            if errors := [stream.error for stream in calm if stream.error]:
                raise RuntimeError(f"An undisturbed stream failed: {errors[0]}")
            expected, numbers = [stream.result() for stream in calm], iter(range(streams))
            striking = threads.submit(self._strike, rounds, interval)
            try:
                for user in [threads.submit(self._use, numbers, expected) for _ in range(self._at_once)]:
                    user.result()
            finally:
                self._done.set()
            striking.result()
        wait_for(lambda: faults.is_whole(self._server), "the server to be whole again")
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: self._held() == 0, "every block to be released", 30)
        self.tally.leaked = self._held()
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: not any(map(faults.lives, self._victims)), "what was struck to end", 30)
        self.tally.survivors = sum(map(faults.lives, self._victims))
        return self.tally

    def _use(self, numbers: Iterator[int], expected: Sequence[Json]) -> None:
        while not self._done.is_set() and (number := next(numbers, None)) is not None:
            chance = random.Random(f"{self._seed} {number}")
            pick = chance.randrange(len(self._calls))
            drop_after = chance.randrange(1, 8) if chance.random() < DROPPED_SHARE else None
            stream = ResumedStream(self._server.url, *self._calls[pick], drop_after).run()
            with self._counting:
                self.tally.add(stream, expected[pick])

    def _strike(self, rounds: Iterator[list[Fault]], interval: float) -> None:
        chance, start = random.Random(self._seed), time.monotonic()
        try:
            while not self._done.wait(chance.uniform(0.5, 1.5) * interval) and (planned := next(rounds, None)):
                # Only the server can tell where its engines are, so it is asked before it is cut off.
                wait_for(lambda: faults.serving(self._server), "a replica to serve")
                struck = []
                for fault in sorted(planned, key=lambda fault: fault[1] not in ("engine", "rank")):
                    if victims := faults.strike(self._server, *fault, chance):
                        self._victims += victims
                        struck.append(fault)
                self.tally.struck.update(struck)
                self.tally.together += len(struck) > 1
                said = ", ".join(map(" ".join, struck)) or "nothing to strike"
                print(f"{time.monotonic() - start:4.0f} s, {self.tally.streams:,} streams: {said}", file=sys.stderr)
        finally:
            self._done.set()

    def _held(self) -> int | None:
        if (blocks := self._server.held_blocks()) is None:
            return None
        return blocks + sum(each["state_slots"]["held"] for each in self._server.serving() if each["state_slots"])


def server_settings(tensor_parallel_size: int = 1) -> Json:
    """With few blocks, so that swap and the tiers are at work too."""
    return {
        "engine": {"device": "cpu", "threads": 1, "num_kv_blocks": 256, "max_model_len": 512},
        "pools": {"main": {"min_replicas": 2, "tensor_parallel_size": tensor_parallel_size}},
        "cache": {"host_size": "64MiB"},
        "frontend_replicas": 2,
    }


@contextlib.contextmanager
def tiny_model(family: str) -> Iterator[Json]:
    """One of the tests' models, made in another process because that takes torch."""
    code = "import shutil, sys, support.models as m; shutil.copytree(m.tiny_chat_model(sys.argv[1]), sys.argv[2])"
    paths = os.pathsep.join([str(Path(__file__).parents[2] / "tests"), os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", "-c", code, family, f"{folder}/model"]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": paths.rstrip(os.pathsep)}, check=True)
        yield {"model": f"{folder}/model", "chat_template": TINY_TEMPLATE}


def report(tally: Tally, counters: dict[str, int]) -> None:
    kinds = ", ".join(f"{count} {action} {kind}" for (action, kind), count in sorted(tally.struck.items()))
    print(f"Faults: {tally.struck.total()}, {tally.together} times several together: {kinds}.")
    print(f"Streams: {tally.streams:,}, of which {tally.reconnected:,} reconnected.")
    print(f"As one ingress counted: {counters['migrations']} migrations and {counters['resumes']} resumes.")
    print(f"Lost: {tally.lost.total()}. Altered: {len(tally.altered)}.")
    print(f"Leaked blocks and slots: {'unknown, as work never ended' if tally.leaked is None else tally.leaked}.")
    print(f"Processes that outlived their fault: {tally.survivors}.")
    print(f"Longest pause: {max(tally.pauses):.1f} s. In the median stream: {median(tally.pauses):.2f} s.")
    for error, count in tally.lost.items():
        print(f"{count} lost to: {error}", file=sys.stderr)
    for expected, result in tally.altered[:3]:
        print(f"Expected {expected}\nbut got {result}", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("model", nargs="?", help="one whose template takes tools (default: a tiny one of --family)")
    parser.add_argument("--family", default=TINY_FAMILY, help="in tests/support/models.py (default: %(default)s)")
    parser.add_argument("--streams", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--at-once", type=int, default=64, help="open streams (default: %(default)s)")
    parser.add_argument("--interval", type=float, default=12, help="mean seconds between faults (default: %(default)s)")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rounds = shuffled_rounds(every_fault(args.tensor_parallel_size > 1), random.Random(args.seed))
    with (
        contextlib.nullcontext({"model": args.model}) if args.model else tiny_model(args.family) as model,
        served(**model, **server_settings(args.tensor_parallel_size)) as server,
    ):
        tally = Chaos(server, args.seed, args.at_once).run(args.streams, rounds, args.interval)
        report(tally, server.counters())
    return int(not tally.is_clean)


if __name__ == "__main__":
    sys.exit(main())
