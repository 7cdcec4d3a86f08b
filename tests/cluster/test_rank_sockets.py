"""What passes through Ray between a replica and its ranks. Threads stand in for the actors."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import ray

from kvferry.cluster.replica.rank_actors import RankActor, RankActors
from kvferry.engine import EngineSettings
from kvferry.engine.cache.messages import Copy
from kvferry.engine.execution.runner import Runner
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.plan import Plan
from support.models import tiny

INLINE_BYTES = 100 << 10  # Ray puts anything larger in its object store


class Handle:
    def __init__(self, actor):
        self._actor, self._thread = actor, ThreadPoolExecutor(1)

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self._actor, name)(*arguments)
            assert len(pickle.dumps((arguments, result))) < INLINE_BYTES
            return result

        return SimpleNamespace(remote=lambda *arguments: self._thread.submit(call, *arguments))


class Rank(RankActor):
    """It exports what it has imported."""

    def __init__(self):
        pass  # with no watchdog

    def call(self, method, *arguments):
        if method is not Runner.run:
            return self.held
        self.held = np.stack([copy.data for copy in arguments[0].copies])


@pytest.mark.parametrize("method", [Runner.export, Runner.export_state])
def test_kv_passes_outside_the_object_store_and_a_rank_gets_only_its_heads(monkeypatch, method):
    monkeypatch.setattr(ray, "get", lambda calls: [call.result(30) for call in calls])
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    ranks = RankActors.__new__(RankActors)
    ranks._resolved = ResolvedConfig.of(str(tiny("llama")), EngineSettings(device="cpu", tensor_parallel_size=2))
    ranks._actors, ranks._threads = [Handle(Rank()), Handle(Rank())], ThreadPoolExecutor(2)
    ranks._sockets = ranks._connect()
    heads = ranks._resolved.groups.specs[0].kv_heads
    blocks = np.random.default_rng(0).integers(256, size=(64, 8, 2, 16, heads, 256), dtype=np.uint8)
    ranks.run(Plan([Copy("import", 0, number, block) for number, block in enumerate(blocks)]))
    assert np.array_equal(np.concatenate(ranks.call(method), axis=4), blocks)
