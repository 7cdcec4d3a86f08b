"""All of the Neuron back end that needs no torch-xla."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.cluster import inventory
from kvferry.cluster.config import AppSettings
from kvferry.deployments.commands.plan import print_plan
from kvferry.deployments.serve_file import ServeFile
from kvferry.engine import LLM, ConfigError
from kvferry.kernels import devices
from kvferry.kernels.collective import Rendezvous
from kvferry.kernels.neuron import cores
from kvferry.kernels.neuron.buckets import GATHERED_TOKENS, SCRATCH, Buckets
from kvferry.kernels.neuron.runtime import neuron_variables
from kvferry.kernels.operands import Batch, Bounds
from kvferry.kernels.registry import installed
from support.models import tiny
from support.servers import ROOT

LARGE = {"num_attention_heads": 32, "hidden_size": 4096, "num_hidden_layers": 32, "dtype": "bfloat16"}
MISTRAL = LARGE | {"model_type": "mistral", "num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 32000}
QWEN = {"model_type": "qwen2", "num_attention_heads": 20, "num_key_value_heads": 20, "hidden_size": 2560}
QWEN = LARGE | QWEN | {"num_hidden_layers": 40, "intermediate_size": 6912, "vocab_size": 151936}


@settings(max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 8000), st.sampled_from([1, 1, 1, 2, 32, 33, 190])), min_size=1, max_size=40))
def test_any_batch_becomes_passes_of_compiled_shapes_that_write_each_row_once(spans):
    buckets = Buckets(200, Bounds(2, 40, 512), 16)
    positions = np.concatenate([np.arange(cached, cached + new, dtype=np.int32) for cached, new in spans])
    starts = np.cumsum([0, *(new for _, new in spans)], dtype=np.int32)
    batch = Batch(positions + 5, positions, starts, np.arange(1024 * len(spans), dtype=np.int32).reshape(2, -1, 512))
    passes = list(buckets.passes(batch))
    assert sorted(row for each in passes for row in each.rows) == list(range(batch.rows))
    for shape, rows, numbers in passes:
        assert shape in buckets.shapes() and shape.sequences * shape.blocks * 16 <= GATHERED_TOKENS
        assert positions[rows].max() < shape.blocks * 16
        slots = np.split(numbers, np.cumsum(buckets.sizes(shape)))[2].reshape(2, -1)
        assert slots[1, : len(rows)].tolist() == (batch.slots(1, 16)[rows] + 16).tolist()
        assert (slots[:, len(rows) :] // 16 == SCRATCH).all()


def test_cores_are_counted_from_the_driver_and_narrowed_by_the_variable(tmp_path, monkeypatch):
    monkeypatch.delenv(cores.VISIBLE, raising=False)
    assert cores.visible_cores(tmp_path) == []
    (tmp_path / "dev").mkdir()
    for chip in ("neuron0", "neuron1"):
        (tmp_path / "dev" / chip).touch()
    (facts := tmp_path / "sys/devices/virtual/neuron_device/neuron1").mkdir(parents=True)
    (facts / "core_count").write_text("4\n")
    assert cores.visible_cores(tmp_path) == list(range(6))
    monkeypatch.setenv(cores.VISIBLE, "1,3-5")
    assert cores.visible_cores(tmp_path) == [1, 3, 4, 5]
    monkeypatch.setenv(cores.VISIBLE, "all")
    with pytest.raises(ValueError, match="such as 0,2-3"):
        cores.visible_cores(tmp_path)


def test_each_rank_takes_one_core_and_the_users_compiler_flags_win(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--auto-cast=matmult")
    variables = neuron_variables(Rendezvous(1, 2, 1, 2, gpu=1, port=99), [4, 5])
    assert variables["NEURON_CC_FLAGS"] == "--model-type=transformer --auto-cast=matmult"
    assert (variables[cores.VISIBLE], variables["NEURON_RT_ROOT_COMM_ID"]) == ("5", "127.0.0.1:99")
    assert (variables["NEURON_PJRT_PROCESSES_NUM_DEVICES"], variables["NEURON_PJRT_PROCESS_INDEX"]) == ("1,1", "1")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_missing_device_is_an_error_that_names_the_way_to_test_without_one(monkeypatch, ranks):
    monkeypatch.setattr(devices, "visible_cores", list)
    with pytest.raises(ConfigError, match=rf"needs {ranks} NeuronCore\(s\), but 0 are visible.*xla-cpu"):
        LLM(tiny("mistral"), skip_tokenizer_init=True, device="neuron", tensor_parallel_size=ranks)


@pytest.mark.skipif(bool(installed("torch-neuronx")), reason="the Neuron SDK is installed")
def test_a_missing_sdk_is_an_error_and_not_a_quiet_move_to_the_cpu(monkeypatch):
    monkeypatch.setattr(devices, "visible_cores", lambda: [0])
    with pytest.raises(ConfigError, match=r"torch-neuronx.* not installed \(get the Neuron SDK") as raised:
        LLM(tiny("mistral"), skip_tokenizer_init=True, device="neuron")
    assert "xla-cpu" not in str(raised.value)


def test_a_pool_asks_ray_for_a_core_for_each_rank_unless_it_runs_on_the_cpu(monkeypatch):
    def pool(**keys):
        return AppSettings.parse({"model": "m", "pools": {"p": {"device": "neuron", **keys}}}).pools["p"]

    assert inventory.placement_options(pool(), "neuron")["ray_actor_options"]["resources"] == {"neuron_cores": 1}
    bundles = inventory.placement_options(pool(tensor_parallel_size=2), "neuron")["placement_group_bundles"]
    assert [bundle.get("neuron_cores") for bundle in bundles] == [None, 1, 1]
    assert "neuron" not in str(
        inventory.placement_options(pool(tensor_parallel_size=2, attention_backend="xla-cpu"), "neuron")
    )
    monkeypatch.setattr(inventory.ray, "cluster_resources", lambda: {"neuron_cores": 1})
    monkeypatch.setattr(inventory, "can_add_nodes", lambda: False)
    assert inventory.default_device() == "neuron"
    with pytest.raises(ConfigError, match="needs 2 neuron_cores, but the Ray cluster has 1"):
        inventory.check_resources({"p": (pool(tensor_parallel_size=2), "neuron")})


@pytest.mark.parametrize(
    ("name", "config", "figures"),
    [
        ("mistral-neuron", MISTRAL, ["Pool inf2: neuron", "at most 6.8GiB a rank"]),
        ("mixed", MISTRAL, ["Pool gpu: cuda", "Pool inf2: neuron", "Pool cpu: cpu"]),
        ("qwen-openvino", QWEN, ["Pool main: openvino", "3.7GiB", "KV per token  212.5KiB"]),
    ],
)
def test_plan_needs_none_of_the_devices(tmp_path, monkeypatch, capsys, name, config, figures):
    monkeypatch.setattr("kvferry.deployments.commands.plan.usable_memory", lambda: 64 << 30)
    (tmp_path / "config.json").write_text(json.dumps(config | {"sliding_window": None}))
    args = ServeFile.of(str(ROOT / "configs" / f"{name}.yaml")).args | {"model": str(tmp_path)}
    assert print_plan(AppSettings.parse(args), gpu_memory=24 << 30) == 0
    printed = capsys.readouterr().out
    assert [figure for figure in figures if figure not in printed] == [], printed
