from collections import Counter
from dataclasses import replace

import pytest

from kvferry.engine.cache.pool import BlockPool
from kvferry.engine.lease import LOOKAHEAD
from support.simulation import World, calm, stormy


def test_one_replica_under_delays_aborts_and_memory_pressure():
    totals = sum(map(calm, range(40)), Counter())
    kinds = ["aborts", "cached_tokens", "copied_blocks", "swapped_in_blocks", "recomputed_tokens"]
    assert [kind for kind in kinds if totals[kind] < 20] == []


@pytest.mark.parametrize("seeds", [range(16), pytest.param(range(16, 80), marks=pytest.mark.slow)], ids=str)
def test_several_replicas_under_crashes_drains_and_lost_messages(seeds):
    totals = sum(map(stormy, seeds), Counter())
    kinds = [
        "manager restarts",
        "migrations",
        "resumes",
        "transfers",
        "handoffs",
        "tier hits",
        "failed fetches",
        "stale reports",
        "rollbacks",
    ]
    assert [kind for kind in kinds if totals[kind] < 10] == []


def test_drafts_right_and_wrong_alter_no_reply_and_leak_no_block(monkeypatch):
    totals = sum((stormy(seed, monkeypatch) for seed in range(12)), Counter())
    assert totals["guessed_tokens"] > 2 * totals["accepted_tokens"] > 2000
    assert [kind for kind in ("swapped_in_blocks", "migrations", "rollbacks", "transfers") if totals[kind] < 10] == []


@pytest.mark.parametrize("seed", range(8))
def test_a_long_request_is_not_starved_by_a_stream_of_short_ones(seed):
    world = World(seed)
    for _ in range(8):
        world.submit(10, 12, n=1)
    long = world.submit(150, 50, n=1)
    while long in world.homes:
        assert world.now < 3000
        if len(world.homes) < 10:
            world.submit(10, 12, n=1)
        world.tick()
    world.finish()


def test_handoffs_queue_in_order_and_free_their_blocks_once_fetched():
    world = World(seed=2)
    requests = [world.submit(40, 60, n=1) for _ in range(2)]
    while not all(world.replies[each][0] for each in requests):
        world.tick()
    world.add_replica()
    (first, source), (_, target) = world.engines.items()
    handoffs = [source.hand_off(each.request.id) for each in list(source.scheduler.running.values())]
    for number, handoff in enumerate(handoffs):
        request = world.requests[requests[number]]
        target.scheduler.add(replace(request, choices={0: world.replies[request.id][0][:]}), handoffs=handoff)
    assert [each.request.id for each in target.scheduler.waiting.values()] == requests
    before = target.scheduler.counters.prefill_tokens
    for _ in range(200):
        world.tick()
    assert target.scheduler.counters.prefill_tokens == before and world.happened["handoffs"] == 2
    assert world.manager.replicas[first].tables.counts().held == 0  # without a word from the ingress


def test_with_the_manager_paused_streams_spend_their_lease_and_nothing_is_admitted():
    world = World(seed=2)
    first = world.submit(5, 190, n=1)
    (reply,) = world.replies[first]
    while len(reply) < 30:
        world.tick()
    world.paused, before = True, len(reply)
    second = world.submit(5, 5, n=1)
    for _ in range(400):
        world.tick()
    assert before + 8 <= len(reply) <= before + 3 * LOOKAHEAD
    assert world.replies[second] == [[]]
    world.paused = False
    world.finish()


@pytest.mark.parametrize(
    ("method", "fault"),
    [("release", lambda pool, block: None), ("retain", lambda pool, block: block), ("allocate", lambda pool: 0)],
)
def test_the_simulation_notices_broken_bookkeeping(monkeypatch, method, fault):
    monkeypatch.setattr(BlockPool, method, fault)
    with pytest.raises(AssertionError):
        calm(0)
