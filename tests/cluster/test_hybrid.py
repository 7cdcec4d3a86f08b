"""A model with recurrent state on two replicas with a disk tier. Whatever happens, a stream is the same bits."""

import os
import re
import signal

import pytest

from kvferry.engine.cache.keys import STATE
from support.models import random_prompt, tiny_chat_model
from support.servers import faulty_config
from trials.client import wait_for

pytestmark = pytest.mark.slow

SCHEMA = {"type": "array", "items": {"enum": ["north", "south", 7, None]}, "minItems": 60}
BODIES = [
    {"prompt": random_prompt(20 + 30 * seed, seed)["prompt_token_ids"], "seed": seed, "n": 1 + seed % 2}
    | {"max_tokens": 150, "logprobs": 0, "structured_outputs": {"json": SCHEMA}}
    for seed in range(4)
]


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return tmp_path_factory.mktemp("tier")


@pytest.fixture(scope="module")
def server(ray, disk):
    config = faulty_config(
        model=str(tiny_chat_model("qwen3.5")),
        engine={"num_kv_blocks": 800, "num_state_slots": 16, "max_model_len": 512, "threads": 1},
        pools={"main": {"min_replicas": 2, "resources": {"first": 0.01}}},
        cache={"transfers": "always", "disk_dir": str(disk), "disk_size": "64MiB"},
    )
    with ray.serve(config) as server:
        wait_for(lambda: len(server.serving()) == 2, "two replicas")
        yield server


def wait_until_nothing_is_held(server):
    server.wait_until_idle()
    wait_for(lambda: all(each["state_slots"]["held"] == 0 for each in server.serving()), "every slot to be released")


def cached_tokens(stream):
    return stream.wait().usage["prompt_tokens_details"]["cached_tokens"]


def test_a_reply_is_continued_from_its_snapshot_on_both_replicas(server):
    first = {"prompt": "x" * 100, "max_tokens": 40, "structured_outputs": {"regex": "[a-z]{60}"}}
    history = first["prompt"] + server.stream(**first).result()[0]["text"]
    wait_until_nothing_is_held(server)
    before = server.counters()
    turns = [server.stream(prompt=f"{history} {number}", max_tokens=60, ignore_eos=True) for number in range(6)]
    assert [cached_tokens(turn) for turn in turns] == [128] * 6
    wait_until_nothing_is_held(server)
    assert server.counters()["transferred_states"] > before["transferred_states"]


def test_an_evicted_snapshot_comes_back_from_the_disk_unless_it_is_damaged(server, disk):
    def flood(salt):
        prompts = [random_prompt(40, seed)["prompt_token_ids"] for seed in range(60)]
        for start in range(0, 60, 10):
            body = {"prompt": prompts[start : start + 10], "max_tokens": 1, "cache_salt": salt}
            server.http.post("/v1/completions", json=body).raise_for_status()
        wait_until_nothing_is_held(server)

    body = {"prompt": random_prompt(100, 99)["prompt_token_ids"], "seed": 1, "max_tokens": 5, "logprobs": 0}
    expected = server.stream(**body).result()
    for damaged, hit in ((False, 80), (True, 0)):
        flood(str(damaged))
        files = list(disk.glob(f"v1/*/*-{STATE}.kvu"))
        for path in files if damaged else ():
            path.write_bytes(path.read_bytes()[:-1])
        stream = server.stream(**body)
        assert files and stream.result() == expected and cached_tokens(stream) == hit
    assert re.search('kvferry_state_slots{.*pool="main",state="cached"}', server.http.get("/metrics").text)


def test_a_stream_under_a_schema_is_the_same_through_a_drain_and_a_kill(server):
    def disturb(action):
        wait_for(lambda: len(server.serving()) == len(server.cluster()["replicas"]) == 2, "two replicas")
        before, streams = server.counters(), [server.stream(**body) for body in BODIES]
        wait_for(lambda: all(len(stream.pieces) >= 10 for stream in streams), "every stream to be under way")
        action(max(server.serving(), key=lambda replica: replica["running"]))
        results = [stream.result() for stream in streams]
        wait_until_nothing_is_held(server)
        return results, {name: count - before[name] for name, count in server.counters().items()}

    expected, _ = disturb(lambda replica: None)
    results, change = disturb(server.drain)
    assert results == expected and change["transferred_states"] >= change["migrations"] > 0
    assert change["prefill_tokens"] < 32 * len(BODIES)  # only what lies past the prompts' snapshots
    results, change = disturb(lambda replica: os.kill(replica["pid"], signal.SIGKILL))
    assert results == expected and change["resumes"] > 0
