"""Which requests the router moves, given its picture of the replicas."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from kvferry.cluster.config import PoolSettings
from kvferry.cluster.directory import ReplicaDirectory, ReplicaEntry
from kvferry.cluster.kv_transfer import rpc
from kvferry.cluster.messages import ReplicaStatus
from kvferry.deployments.dispatch.channel import Attempt
from kvferry.deployments.dispatch.router import Router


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
        channel = await router.channel_for(None, "prefill", by_prefix=False)
        for name in ("running", "new", "handed over"):
            channel.attempts[name] = Attempt(name, 1, None, brings_kv=name == "handed over", accepted=True)
        channel.attempts["running"].progressed.set_result(None)
        directory.replicas["idle"] = replica("idle", running=0, waiting=0)
        directory.replicas["busy"].listed = not leaving
        router.rebalance()
        await asyncio.sleep(0)

    asyncio.run(rebalance())
    assert {name for call in tell.call_args_list for name in call.args[1].request_ids} == moved
