"""The store's budget and time limit, with a clock that the test moves."""

import random
from types import SimpleNamespace

import pytest

from kvferry.cluster.response_store import LOST_SECONDS, RECORD_BYTES, ResponseStore, Stored


def record(size, state="ended"):
    return Stored(state, b"r" * (size - RECORD_BYTES - 2), b"i", b"h")


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def store(clock):
    return ResponseStore(3000, 10, lambda: clock.now)


def held(store, names):
    return "".join(name for name in names if store.get(name, False))


def test_the_least_recently_used_make_room_but_never_a_running_one(store):
    assert store.put("r", record(1000, "running")) and store.put("a", record(1000)) and store.put("b", record(1000))
    store.get("a", True)
    assert store.put("c", record(1000))
    assert not store.put("d", record(2001))
    assert held(store, "rabcd") == "rac"


def test_a_response_expires_unless_it_is_used_or_running(store, clock):
    for name, state in (("r", "running"), ("a", "ended"), ("b", "ended")):
        store.put(name, record(1000, state))
    clock.now = 9
    store.get("a", False)
    clock.now = 11
    assert not store.delete("b") and held(store, "rab") == "ra" and store.size == 2000


def test_a_running_response_is_lost_until_an_ingress_runs_it(store, clock):
    store.put("a", record(1000, "running"))
    store.put("b", record(1000, "running"))
    clock.now = LOST_SECONDS
    assert store.renew({"a": (5, 1)}) == {}
    clock.now += 1
    assert [store.get(name, False).state for name in "ab"] == ["running", "lost"]
    assert store.renew({"a": (4, 9), "b": (1, 1), "c": (1, 1)}) == {"c": None}
    assert [store.get(name, False)[::4] for name in "ab"] == [("running", (5, 1)), ("running", (1, 1))]


def test_a_cancellation_stands_though_the_response_ends_before_its_ingress_hears(store):
    store.put("a", record(1000, "running"))
    assert store.cancel("a").state == "cancelled" and store.renew({"a": (0, 0)}) == {"a": "cancelled"}
    assert store.finish("a", record(1200)).state == "cancelled"
    assert store.get("a", True) == record(1000, "cancelled")
    assert store.delete("a") and store.finish("a", record(1200)).state == "deleted" and not store.get("a", True)


def test_the_size_is_exact_and_within_the_budget_whatever_is_done(store, clock):
    rng = random.Random(0)
    actions = [
        lambda name: store.put(name, record(rng.randint(600, 3200), rng.choice(["running", "ended"]))),
        lambda name: store.finish(name, record(rng.randint(600, 3200))),
        lambda name: store.renew({name: (0, 0)}),
        store.cancel,
        store.delete,
    ]
    for _ in range(2000):
        clock.now += rng.expovariate(1 / 4)
        rng.choice(actions)(rng.choice("abcde"))
        assert store.size == sum(each.size for each, _ in store._records.values()) <= 3000
