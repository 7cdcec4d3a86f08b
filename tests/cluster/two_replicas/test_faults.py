"""Whatever happens to the replicas, each stream is the same bits as an undisturbed one."""

import contextlib
import os
import re
import signal

import psutil
import pytest

from support.faulty import HANGS_ONCE, KILLS, RAISES
from support.models import random_prompt
from trials.client import wait_for
from trials.servers import watchdog_of

pytestmark = pytest.mark.slow

BODIES = [
    {"prompt": random_prompt(20 + 30 * seed, seed)["prompt_token_ids"], "seed": seed, "n": 1 + seed % 2}
    | {"max_tokens": 200, "ignore_eos": True, "logprobs": 0, "frequency_penalty": 0.3, "stop": ["never seen"]}
    for seed in range(6)
]
BODIES[1]["structured_outputs"] = {"regex": "([a-z]{3}[0-9]é){60}"}


@pytest.fixture(scope="module")
def expected(server):
    return [stream.result() for stream in [server.stream(**body) for body in BODIES]]


def disturb(server, expected, action):
    """Returns how the counters changed."""
    before, streams = server.counters(), [server.stream(**body) for body in BODIES]
    wait_for(lambda: all(len(stream.pieces) >= 10 for stream in streams), "every stream to be under way")
    action()
    assert any(stream.is_open for stream in streams)
    assert [stream.result() for stream in streams] == expected
    server.wait_until_idle()
    return {name: count - before[name] for name, count in server.counters().items()}


def busiest(server):
    return max(server.serving(), key=lambda replica: replica["running"])


def kill(*pids):
    assert pids
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


def test_a_hot_prefix_is_copied_to_the_other_replica_and_not_computed_there(server):
    shared, before = random_prompt(320, seed=9)["prompt_token_ids"], server.counters()
    server.stream(prompt=[*shared, 3], max_tokens=1).result()
    streams = [server.stream(prompt=[*shared, 4 + number], max_tokens=100, ignore_eos=True) for number in range(12)]
    wait_for(lambda: all(stream.pieces for stream in streams), "every stream to start")
    assert all(replica["running"] >= 3 for replica in server.serving())
    assert {stream.wait().usage["prompt_tokens_details"]["cached_tokens"] for stream in streams} == {320}
    after = server.counters()
    assert after["prefill_tokens"] - before["prefill_tokens"] == 321 + 12
    assert after["transferred_blocks"] > before["transferred_blocks"]


def test_a_fault_of_ours_at_submission_is_a_500_and_harms_no_replica(server):
    replicas = {replica["id"] for replica in server.serving()}
    for body in ({"prompt": RAISES}, {"prompt": RAISES, "structured_outputs": {"regex": "a"}}):
        assert server.http.post("/v1/completions", json=body).status_code == 500
    wait_for(lambda: server.process.log().count("RuntimeError: A bug") >= 2, "both tracebacks")
    assert {replica["id"] for replica in server.serving()} == replicas


def test_a_drain_moves_streams_with_their_blocks_and_the_new_replica_is_warmed(server, expected):
    old, victim = {replica["id"] for replica in server.serving()}, []
    change = disturb(server, expected, lambda: victim.append(busiest(server)) or server.drain(victim[0]))
    assert change["migrations"] > 0 and change["transferred_blocks"] > 0
    assert change["resumes"] == 0 and change["generated_tokens"] == 9 * 200
    # No more than the part of each prompt that the first run couldn't leave in the cache.
    assert change["prefill_tokens"] <= 16 * len(BODIES)
    (new,) = wait_for(lambda: [each for each in server.serving() if each["id"] not in old], "a replacement")
    assert new["blocks"]["cached"] > 0


@pytest.mark.parametrize("kind", ["engine", "cache manager", "Detokenizer", "Tokenizer", "tier"])
def test_a_frozen_process_is_killed_and_replaced_while_monitoring_answers(ray, server, expected, kind):
    body, frozen, queued = {"prompt": "Some text", "seed": 1}, [], []
    reply = server.stream(**body).result()

    def freeze():
        if kind == "engine":
            pid = busiest(server)["pid"]
        elif kind == "cache manager":
            pid = server.cluster()["cache_manager"]["pid"]
        else:
            pid = (ray.actor_pids("TierActor") if kind == "tier" else ray.pids(kind))[0]
        frozen.append(psutil.Process(pid))
        watchdog = watchdog_of(frozen[0])
        watchdog.suspend()  # for a moment, so that the answers are known to have come during the freeze
        frozen[0].suspend()
        statuses = [server.http.get(path).status_code for path in ("/health", "/metrics", "/v1/cluster")]
        assert statuses[1:] == [200, 200] and frozen[0].status() == psutil.STATUS_STOPPED
        watchdog.resume()
        queued.append(server.stream(**body))

    resumes = disturb(server, expected, freeze)["resumes"]
    assert (resumes > 0) == (kind in ("engine", "Detokenizer"))
    assert queued[0].result() == reply
    assert psutil.wait_procs(frozen, timeout=60)[1] == []
    wait_for(lambda: f"(pid {frozen[0].pid}): it is stopped." in server.process.log(), "the watchdog's line")
    assert server.cluster()["cache_manager"]["pid"] not in (frozen[0].pid, None)


@pytest.mark.parametrize("kind", ["engine", "Detokenizer"])
def test_a_process_on_a_silent_node_is_routed_around_and_does_not_outlive_its_thaw(ray, server, expected, kind):
    """With its watchdog stopped too, only the ingress can notice."""
    frozen, lost = [], server.cluster()["replicas_lost"]["main"]

    def freeze():
        process = psutil.Process(busiest(server)["pid"] if kind == "engine" else ray.pids(kind)[0])
        frozen.extend([watchdog_of(process), process])
        for each in frozen:
            each.suspend()

    assert disturb(server, expected, freeze)["resumes"] > 0
    assert server.cluster()["replicas_lost"]["main"] == lost + (kind == "engine")
    line = rf"Lost .*pid {frozen[1].pid} .*ts node went silent"
    wait_for(lambda: re.search(line, server.process.log()), "the ingress's line")
    for each in frozen:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.resume()
    assert psutil.wait_procs(frozen[1:], timeout=60)[1] == []


def test_a_step_that_never_returns_gets_its_replica_replaced(server):
    old = {replica["id"] for replica in server.serving()}
    assert server.stream(prompt=HANGS_ONCE, max_tokens=5, ignore_eos=True).result()[0]["usage"] == 5
    assert "above step_timeout_s" in server.process.log()
    wait_for(lambda: len(old & {replica["id"] for replica in server.cluster()["replicas"]}) == 1, "it to be replaced")


def test_with_every_replica_killed_streams_wait_for_a_replacement(server, expected):
    def kill_all():
        kill(*(replica["pid"] for replica in server.serving()))
        wait_for(lambda: not server.is_healthy(), "/health to fail")

    assert disturb(server, expected, kill_all)["resumes"] >= len(BODIES)


def test_a_request_that_kills_replicas_fails_alone(server, expected):
    poison = []
    disturb(server, expected, lambda: poison.append(server.stream(prompt=KILLS)))
    assert "failed 4 times in a row" in poison[0].wait().error
