"""Handovers from a prefill replica to a decode replica, and what a stopping replica saves, in the simulation."""

import pytest

from kvferry.engine.cache import manager
from kvferry.engine.cache.keys import STATE, PrefixKeys
from kvferry.engine.sequence import Status
from support.simulation import IDENTITY, World

ROOMY = {"block_size": 16, "chunk": 100, "num_blocks": 400}


def add_replica(world, seats=64, **sizes):
    name = world.add_replica(**ROOMY | {"num_slots": 60 * world.hybrid} | sizes)
    world.engines[name].scheduler.max_num_seqs = seats
    return name


def empty_world(seed, windows=(None,), **kind):
    world = World(seed, replicas=0, **kind)
    world.windows = windows
    return world


def text(world, length):
    return [world.random.randrange(50) for _ in range(length)]


def prefill(world, source, length, n=1):
    """A request that has its first tokens, and the handoffs of its choices."""
    request = world.submit(max_tokens=12, n=n, prompt=text(world, length), replica=source)
    while not all(world.replies[request]):
        world.tick()
    return request, world.engines[source].hand_off(world._attempts[request])


def hand_over(world, source, target, request, handoffs):
    attempt = world._attempts[request]
    world._place(request, handoffs, target)
    return lambda: world.engines[source].scheduler.abort(attempt)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("lack", [{"seats": 2}, {"num_blocks": 15}], ids=["seats", "blocks"])
def test_handovers_start_in_order_and_only_those_with_room_are_fetched(seed, lack):
    world = empty_world(seed)
    source, target = add_replica(world), add_replica(world, **lack)  # either way it has room for two
    prefilled = [prefill(world, source, 90) for _ in range(12)]
    releases = [hand_over(world, source, target, *each) for each in prefilled]
    scheduler, started = world.engines[target].scheduler, {}
    while world.homes:
        assert world.now < 5000
        world.tick()
        started |= {each.request.id.partition("/")[0]: None for each in scheduler.running.values()}
        fetched = [each for each in scheduler.waiting.values() if each.status is not Status.WAITING]
        assert len(fetched) + len(scheduler.running) <= 2
    places = [list(started).index(request) for request, _ in prefilled]
    assert all(place >= number - 1 for number, place in enumerate(places))  # only a fetch beside its own may be slower
    assert scheduler.counters.prefill_tokens == 0
    for release in releases:
        release()
    world.finish()


@pytest.mark.parametrize("length", [5, 96, 100])
@pytest.mark.parametrize("kind", ["plain", "window", "hybrid", "uncached"])
def test_the_prompt_of_several_choices_is_exported_once(kind, length):
    world = empty_world(length, (24, None) if kind == "window" else (None,), hybrid=kind == "hybrid")
    source, target = add_replica(world), add_replica(world)
    if kind == "uncached":
        world.engines[target].scheduler._identity = None
    release = hand_over(world, source, target, *prefill(world, source, length, n=5))
    while world.homes:
        world.tick()
    assert world.happened["handoffs"] == 1
    assert world.engines[target].scheduler.counters.prefill_tokens == 0
    release()
    world.finish()


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_stopping_replica_saves_a_prefix_that_is_often_used_before_newer_ones(monkeypatch, hybrid):
    monkeypatch.setattr(manager, "PARTING_BYTES", 4 * 128)  # four of the toy's units
    world = empty_world(0, tier=True, hybrid=hybrid)
    name, hot = add_replica(world), text(world, 64)
    for prompt in [hot + text(world, 20) for _ in range(3)] + [text(world, 100)]:
        world.submit(max_tokens=1, n=1, prompt=prompt)
        world.finish()
    assert not world.tier
    world.engines[name].scheduler.lease.leaving = True
    world.finish()
    keys = PrefixKeys(IDENTITY, None).between(hot, 0, 64)
    assert [key for group, key in world.tier if group != STATE] == keys[::-1]  # a tier drops the first first
    assert ((STATE, keys[-1]) in world.tier) == hybrid
