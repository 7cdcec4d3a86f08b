"""How much sooner a first token comes from blocks that lie elsewhere, and how long a drain pauses a stream."""

import random
import tempfile
from statistics import median

from kvferry.deployments.bench.command import DEFAULT_MODEL
from trials.client import Client, Stream, wait_for
from trials.servers import served

SHARED_TOKENS, OWN_TOKENS = 1024, 32
ROUNDS = 5
ENGINE = {"device": "cpu", "max_model_len": 2048}


def tokens(count: int) -> list[int]:
    return [random.randrange(100, 49000) for _ in range(count)]


def first_token_ms(server: Client, prefix: list[int], cached: int, transferred: bool) -> float:
    """Checks that the prefix came the way that is being measured."""
    before = server.counters()["transferred_blocks"]
    stream = server.stream(prompt=prefix + tokens(OWN_TOKENS), max_tokens=1)
    stream.result()
    seen = stream.usage["prompt_tokens_details"]["cached_tokens"], server.counters()["transferred_blocks"] > before
    if seen != (cached, transferred):
        raise RuntimeError(f"(cached tokens, transferred) is {seen}, not {cached, transferred}.")
    return 1000 * (stream.times[0] - stream.started)


def report(source: str, computed: list[float], fetched: list[float]) -> None:
    slow, quick = median(computed), median(fetched)
    print(f"First token: {slow:,.0f} ms computed, {quick:,.0f} ms from {source}: {slow / quick:.1f} times sooner.")


def from_a_replica() -> None:
    """Only the prefill replica takes new requests, and after it has evicted a prefix, only the other has it."""
    pools = {"small": {"role": "prefill", "num_kv_blocks": 128}, "large": {"role": "decode"}}
    with served(model=DEFAULT_MODEL, engine=ENGINE, pools=pools) as server:
        prefixes = [tokens(SHARED_TOKENS) for _ in range(ROUNDS)]
        for prefix in prefixes:
            server.stream(prompt=prefix, max_tokens=3, ignore_eos=True).result()
        computed = [first_token_ms(server, tokens(SHARED_TOKENS), 0, False) for _ in range(ROUNDS)]
        report("another replica", computed, [first_token_ms(server, each, SHARED_TOKENS, True) for each in prefixes])


def from_the_disk() -> None:
    """With no host tier. The files are as the operating system leaves them: in its page cache."""
    with tempfile.TemporaryDirectory() as folder:
        engine, cache = ENGINE | {"num_kv_blocks": 128}, {"disk_dir": folder, "disk_size": "1GiB"}
        with served(model=DEFAULT_MODEL, engine=engine, cache=cache) as server:
            prefixes = [tokens(SHARED_TOKENS) for _ in range(ROUNDS + 2)]
            computed = [first_token_ms(server, prefix, 0, False) for prefix in prefixes]
            report(
                "the disk", computed, [first_token_ms(server, each, SHARED_TOKENS, True) for each in prefixes[:ROUNDS]]
            )


def drain() -> None:
    with served(model=DEFAULT_MODEL, engine=ENGINE | {"threads": 1}, pools={"main": {"min_replicas": 2}}) as server:
        pauses = [_drain_once(server) for _ in range(3)]
    print(
        f"A drain paused 4 streams of {SHARED_TOKENS:,} tokens' context for at most {max(pauses):.2f} s, in 3 drains."
    )


def _drain_once(server: Client) -> float:
    wait_for(lambda: len(server.serving()) == len(server.cluster()["replicas"]) == 2, "two replicas")
    streams: list[Stream] = [
        server.stream(prompt=tokens(SHARED_TOKENS), max_tokens=300, ignore_eos=True) for _ in range(4)
    ]
    wait_for(lambda: all(stream.pieces for stream in streams), "every prefill")
    before = server.counters()["migrations"]
    for stream in streams:  # prefills pause their neighbours too, which is not the drain's doing
        del stream.times[:-1]
    server.drain(max(server.serving(), key=lambda replica: replica["running"]))
    for stream in streams:
        stream.result()
    if server.counters()["migrations"] == before:
        raise RuntimeError("No stream moved.")
    return max(stream.longest_pause for stream in streams)
