from collections import Counter

from kvferry.cluster.config import PoolSettings
from kvferry.cluster.routing import Candidate, route

ONE = {"main": PoolSettings()}


def spread(candidates, pools, requests):
    """Where a burst goes."""
    loads = Counter()
    for _ in range(requests):
        loads[route("prefill", [each._replace(load=loads[each.name]) for each in candidates], pools).replica] += 1
    return dict(loads)


def test_a_request_follows_its_prefix():
    assert (
        route("prefill", [Candidate("a", "main", 0, 0), Candidate("b", "main", 2, 0, cached=1024)], ONE).replica == "b"
    )


def test_a_conversation_stays_on_its_replica_though_all_have_its_system_prompt():
    candidates = [Candidate("a", "main", 0, 0, cached=2000), Candidate("b", "main", 2, 0, cached=2600)]
    assert route("prefill", candidates, ONE).replica == "b"


def test_a_hot_prefix_does_not_pile_onto_one_replica():
    loads = spread([Candidate("a", "main", 0, 0, cached=8000), Candidate("b", "main", 0, 0)], ONE, 40)
    assert loads == {"a": 22, "b": 18}


def test_a_replica_with_a_queue_loses_to_one_without():
    assert (
        route("prefill", [Candidate("a", "main", 3, 1, cached=8000), Candidate("b", "main", 9, 0)], ONE).replica == "b"
    )


def test_pools_share_work_by_weight():
    pools = {"gpu": PoolSettings(weight=4), "cpu": PoolSettings()}
    assert spread([Candidate("g", "gpu", 0, 0), Candidate("c", "cpu", 0, 0)], pools, 50) == {"g": 40, "c": 10}


def test_roles_keep_the_stages_apart():
    pools = {"p": PoolSettings(role="prefill"), "d": PoolSettings(role="decode")}
    candidates = [Candidate("p", "p", 5, 0), Candidate("d", "d", 5, 0)]
    assert [route(stage, candidates, pools).replica for stage in ("prefill", "decode")] == ["p", "d"]


def test_an_overflow_pool_is_woken_and_used_only_when_the_others_are_full_or_down():
    pools = ONE | {"spare": PoolSettings(overflow=True)}
    busy, full, spare = Candidate("a", "main", 50, 3), Candidate("a", "main", 50, 4), Candidate("s", "spare", 0, 0)
    assert route("prefill", [busy], pools) == route("prefill", [busy, spare], pools) == ("a", [])
    assert route("prefill", [full], pools) == ("a", ["spare"])
    assert route("prefill", [full, spare], pools) == ("s", [])
    assert route("prefill", [spare], pools) == ("s", ["main"])
    assert route("prefill", [], pools) == (None, ["main", "spare"])
