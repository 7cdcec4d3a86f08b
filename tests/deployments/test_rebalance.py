"""Which requests the router moves, given its picture of the replicas."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from kvferry.cluster.config import PoolSettings
from kvferry.cluster.directory import ReplicaDirectory, ReplicaEntry
from kvferry.cluster.kv_transfer import rpc
from kvferry.cluster.messages import Move, ReplicaStatus
from kvferry.deployments.dispatch.channel import Attempt
from kvferry.deployments.dispatch.router import Router
from kvferry.engine.params import SamplingParams
from kvferry.engine.request import Request

REQUEST = Request("request", [1], SamplingParams(), frozenset(), {0: []})


def replica(name, running, waiting):
    return ReplicaEntry(ReplicaStatus(name, name, 0, [], name, running, waiting, 4, False, None, {}, {}, []))


@pytest.mark.parametrize(
    ("idle_role", "leaving", "moved"),
    [
        ("both", False, {"new", "handed over"}),
        ("decode", False, {"handed over"}),
        ("prefill", False, {"new"}),
        ("both", True, {"new", "handed over", "running"}),
        ("decode", True, {"handed over", "running"}),
    ],
)
def test_a_request_moves_only_if_another_replica_does_its_next_stage(monkeypatch, idle_role, leaving, moved):
    monkeypatch.setattr(rpc, "tell", tell := AsyncMock())

    async def rebalance():
        pools = {"busy": PoolSettings(), "idle": PoolSettings(role=idle_role)}
        directory = ReplicaDirectory(pools, dict.fromkeys(pools), None)
        directory.wake = lambda pool: None
        directory.replicas["busy"] = replica("busy", running=4, waiting=2)
        router = Router(directory, None, [], 1)
        channel = await router.channel_for(REQUEST, "prefill", by_prefix=False)
        for name in ("running", "new", "handed over"):
            channel.attempts[name] = Attempt(name, 1, None, brings_kv=name == "handed over", accepted=True)
        channel.attempts["running"].progressed.set_result(None)
        directory.replicas["idle"] = replica("idle", running=0, waiting=0)
        directory.replicas["busy"].listed = not leaving
        router.rebalance()
        await asyncio.sleep(0)

    asyncio.run(rebalance())
    assert {name for call in tell.call_args_list for name in call.args[1].request_ids} == moved


@pytest.mark.parametrize(
    ("running", "waiting", "overflow", "moved"),
    [
        (0, 0, False, ["one", "two", "three"]),
        (2, 0, False, ["one", "three"]),  # the second has two sequences
        (4, 0, False, []),
        (1, 1, False, []),
        (0, 0, True, []),
    ],
)
def test_streams_leave_an_overflow_pool_as_far_as_an_ordinary_one_has_room(
    monkeypatch, running, waiting, overflow, moved
):
    monkeypatch.setattr(rpc, "tell", tell := AsyncMock())

    async def rebalance():
        pools = {"cpu": PoolSettings(overflow=True), "gpu": PoolSettings(overflow=overflow)}
        directory = ReplicaDirectory(pools, dict.fromkeys(pools), None)
        directory.wake = lambda pool: None
        directory.replicas["cpu"] = replica("cpu", running=4, waiting=0)
        router = Router(directory, None, [], 1)
        channel = await router.channel_for(REQUEST, "prefill", by_prefix=False)
        for name in ("one", "two", "three"):
            channel.attempts[name] = Attempt(name, 1 + (name == "two"), None, accepted=True)
            channel.attempts[name].progressed.set_result(None)
        directory.replicas["gpu"] = replica("gpu", running, waiting)
        router.rebalance()
        await asyncio.sleep(0)

    asyncio.run(rebalance())
    assert [call.args[1] for call in tell.call_args_list] == ([Move(moved, only_waiting=False)] if moved else [])
