from collections import Counter

import pytest

from kvferry.engine.cache.lease import LOOKAHEAD
from kvferry.engine.cache.pool import BlockPool
from kvferry.engine.sampling.lookup import Lookup
from support.simulation import World


def live(world, chances, ticks=300):
    for _ in range(ticks):
        for action, chance in {world.submit: 0.08 * len(world.engines), world.abort: 0.01, **chances}.items():
            if world.random.random() < chance:
                action()
        world.tick()
    world.finish()
    return world.totals()


def calm(seed):
    return live(World(seed), {})


def stormy(seed, monkeypatch=None):
    world = World(seed, replicas=3, tier=seed % 2, faults=0.05, speculative_tokens=20 if monkeypatch else 0)
    if monkeypatch:
        monkeypatch.setattr(Lookup, "guess", world.guess)
    faults = [
        world.restart_manager,
        lambda: world.replace_replica(drain=True),
        lambda: world.replace_replica(drain=False),
    ]
    return live(world, dict.fromkeys(faults, 0.008))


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
        "loans",
        "tier hits",
        "failed fetches",
        "stale reports",
        "rollbacks",
    ]
    assert [kind for kind in kinds if totals[kind] < 10] == []


def test_guesses_right_and_wrong_alter_no_reply_and_leak_no_block(monkeypatch):
    totals = sum((stormy(seed, monkeypatch) for seed in range(12)), Counter())
    assert totals["guessed_tokens"] > 2 * totals["accepted_tokens"] > 2000
    assert [kind for kind in ("swapped_in_blocks", "migrations", "rollbacks", "loans") if totals[kind] < 10] == []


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
