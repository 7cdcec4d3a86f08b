"""`tensor_parallel_size: auto` and the limits on a step, from devices that only have a size."""

import json
import os
import subprocess
import sys

import pytest

from kvferry.engine import EngineSettings
from kvferry.engine.loading.resolved import ResolvedConfig
from support.models import quick_llm, tiny

PROGRAM = """
import json, sys, ray
from kvferry.cluster.config import AppSettings
from kvferry.deployments.resolve import with_ranks
from kvferry.engine import ConfigError
from kvferry.kernels.platform import Platform

class Card(Platform):
    def memory(self, index, local_ranks):
        is_second = ray.get_runtime_context().get_node_id() == second
        return (2 if is_second else 64) << 20

ray.init()
(second,) = [node["NodeID"] for node in ray.nodes() if "second" in node["Resources"]]
engine = {"tensor_parallel_size": "auto", "max_num_batched_tokens": 16, "max_num_seqs": 4, "gpu_memory_utilization": 1}
found = []
for resources in ({"first": 1}, {}, {"absent": 1}):
    settings = AppSettings.parse({"model": sys.argv[1], "engine": engine, "pools": {"main": {"resources": resources}}})
    try:
        found.append(with_ranks(settings, {"main": Card("cuda", "rank")}).pools["main"].engine.tensor_parallel_size)
    except ConfigError as error:
        found.append(str(error))
print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_pool_is_sized_for_the_smallest_device_that_it_may_get(ray):
    command = [sys.executable, "-c", PROGRAM, tiny("llama")]
    printed = subprocess.check_output(command, env=os.environ | ray.env, text=True)
    on_large, on_any, on_none = json.loads(printed.splitlines()[-1])
    # Four contexts take 2.25MiB of KV, and 1.5MiB on the rank that has two of the three heads.
    assert (on_large, on_any) == (1, 2) and "no rank to measure" in on_none


def test_on_a_cpu_auto_is_one_rank():
    with quick_llm(tiny("llama"), tensor_parallel_size="auto") as llm:
        assert len(llm.resolved.shards) == 1


@pytest.mark.parametrize(
    ("device", "gib", "given", "limits"),
    [
        ("cuda", 80, {}, (8192, 512)),
        ("cuda", 40, {}, (4096, 256)),
        ("cuda", 15, {}, (2048, 256)),
        ("cuda", 80, {"max_num_batched_tokens": 512}, (512, 512)),
        ("cpu", 80, {}, (512, 256)),
    ],
)
def test_limits_on_a_step_follow_the_card_unless_they_are_set(device, gib, given, limits):
    resolved = ResolvedConfig.of(str(tiny("llama")), EngineSettings.parse({"device": device} | given))
    settings = resolved.sized_for(gib << 30).settings
    assert (settings.max_num_batched_tokens, settings.max_num_seqs) == limits
