"""Run seeded streams while killing and draining the server's processes at random, and compare them with calm ones."""

import argparse
import contextlib
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import psutil

from kvferry.deployments.bench.command import DEFAULT_MODEL
from trials.client import Client, Json, Stream, wait_for
from trials.servers import replica_pids, served

DISTINCT_REQUESTS = 50
FAULTS = ("drain", "engine", "detokenizer", "tokenizer", "cache manager")


def make_bodies(chance: random.Random) -> list[Json]:
    openings = [" ".join(str(chance.randrange(100)) for _ in range(length)) for length in (1, 10, 30)]
    return [
        {
            "prompt": f"{chance.choice(openings)}. Story {number}: Once upon a time",
            "seed": number,
            "n": chance.choice([1, 1, 1, 2]),
            "max_tokens": chance.randrange(8, 48),
            "presence_penalty": chance.choice([0, 0.5]),
            "stop": chance.choice([[], [" and"]]),
            "logprobs": 0,
        }
        for number in range(DISTINCT_REQUESTS)
    ]


def strike(server: Client, fault: str, chance: random.Random) -> bool:
    """False if there is nothing of the kind to strike just now."""
    replicas = server.serving()
    if fault == "drain":
        if replicas:
            server.drain(chance.choice(replicas))
        return bool(replicas)
    if fault == "engine":
        pids = [pid for replica in replicas for pid in (replica["pid"], *replica["rank_pids"])]
    elif fault == "cache manager":
        pids = [server.cluster()["cache_manager"]["pid"]]
    else:
        pids = replica_pids(fault.capitalize(), psutil.Process())
    ours = [process for process in psutil.Process().children(recursive=True) if process.pid in pids]
    with contextlib.suppress(IndexError, psutil.NoSuchProcess):
        chance.choice(ours).kill()
        return True
    return False


def torment(server: Client, chance: random.Random, seconds: float, done: threading.Event) -> Counter[str]:
    """Each kind in turn, in shuffled order, so that even a short run sees them all."""
    struck: Counter[str] = Counter()
    while True:
        for fault in chance.sample(FAULTS, len(FAULTS)):
            if done.wait(chance.uniform(0.5, 1.5) * seconds):
                return struck
            struck[fault] += strike(server, fault, chance)


def run_streams(server: Client, bodies: list[Json], at_once: int) -> list[Stream]:
    with ThreadPoolExecutor(at_once) as users:
        return list(users.map(lambda body: server.stream(**body).wait(), bodies))


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--at-once", type=int, default=16, help="open streams (default: %(default)s)")
    parser.add_argument("--interval", type=float, default=15, help="mean seconds between faults (default: %(default)s)")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chance = random.Random(args.seed)
    bodies = make_bodies(chance)
    picks = [chance.randrange(len(bodies)) for _ in range(args.streams)]
    # Few blocks, so that swap and the tiers are at work too.
    engine = {"device": "cpu", "threads": 1, "num_kv_blocks": 64, "max_model_len": 512}
    pools = {"main": {"min_replicas": 2, "tensor_parallel_size": args.tensor_parallel_size}}
    with served(model=args.model, engine=engine, pools=pools, cache={"host_size": "256MiB"}) as server:
        expected = [stream.result() for stream in run_streams(server, bodies, args.at_once)]
        done = threading.Event()
        with ThreadPoolExecutor(1) as tormentor:
            faults = tormentor.submit(torment, server, chance, args.interval, done)
            try:
                streams = run_streams(server, [bodies[pick] for pick in picks], args.at_once)
            finally:
                done.set()
        wait_for(lambda: server.is_healthy() and len(server.serving()) == 2, "the cluster to be whole again")
        with contextlib.suppress(TimeoutError):
            server.wait_until_idle()
        leaked, counters = server.held_blocks(), server.counters()

    lost = Counter(stream.error for stream in streams if stream.error)
    altered = sum(not each.error and each.result() != expected[pick] for each, pick in zip(streams, picks, strict=True))
    pauses = [stream.longest_pause for stream in streams]
    print(f"Faults: {', '.join(f'{count} {fault}' for fault, count in sorted(faults.result().items()))}")
    print(f"Migrations: {counters['migrations']}. Resumes: {counters['resumes']}.")
    print(f"Streams: {len(streams)}. Lost: {lost.total()}. Altered: {altered}.")
    print(f"Leaked blocks: {'unknown, as the replicas never came to rest' if leaked is None else leaked}.")
    print(f"Longest pause: {max(pauses):.1f} s. In the median stream: {median(pauses):.2f} s.")
    for error, count in lost.items():
        print(f"{count} lost to: {error}", file=sys.stderr)
    return int(bool(lost or altered or leaked != 0))


if __name__ == "__main__":
    sys.exit(main())
