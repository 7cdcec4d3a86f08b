"""All of the Neuron back end that needs no torch-xla."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.cluster import inventory
from kvferry.cluster.config import AppSettings
from kvferry.deployments.commands.plan import print_plan
from kvferry.deployments.serve_file import ServeFile
from kvferry.engine import LLM, ConfigError
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.settings import EngineSettings
from kvferry.kernels import devices
from kvferry.kernels.collective import Rendezvous
from kvferry.kernels.neuron import cores
from kvferry.kernels.neuron.buckets import GATHERED_TOKENS, SCRATCH, Buckets
from kvferry.kernels.neuron.runtime import neuron_variables
from kvferry.kernels.operands import Batch, Bounds
from kvferry.kernels.platform import DeviceMissing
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
    monkeypatch.setattr(cores, "visible_cores", list)
    with pytest.raises(ConfigError, match=rf"needs {ranks} NeuronCore\(s\), but 0 are visible.*xla-cpu"):
        LLM(tiny("mistral"), skip_tokenizer_init=True, device="neuron", tensor_parallel_size=ranks)


def resolve(tmp_path, ranks, **settings):
    (tmp_path / "config.json").write_text(json.dumps(MISTRAL | {"num_attention_heads": 64}))
    return ResolvedConfig.of(str(tmp_path), EngineSettings(device="neuron", tensor_parallel_size=ranks, **settings))


@pytest.mark.parametrize("ranks", [1, 2, 4, 8, 12, 16, 24, 32, 64])
def test_a_number_of_ranks_that_some_neuron_chip_can_join_is_accepted(tmp_path, ranks):
    assert len(resolve(tmp_path, ranks).shards) == ranks


@pytest.mark.parametrize("ranks", [3, 5, 6, 20, 48])
def test_another_number_of_ranks_is_refused_except_on_xlas_cpu_device(tmp_path, ranks):
    with pytest.raises(ConfigError, match=rf"size is {ranks}, .* Set it to 1, 2, 4, 8, 12, 16, 24 or a multiple of 32"):
        resolve(tmp_path, ranks)
    assert len(resolve(tmp_path, ranks, attention_backend="xla-cpu").shards) == ranks


@pytest.mark.parametrize(
    ("family", "ranks", "said"),
    [
        ("Trn1", 4, "on trn1 can't join that many cores. Set it to 1, 2, 8, 16 or a multiple of 32"),
        ("Trn1n", 24, "on trn1 can't join"),
        ("Trn1", 8, "went on"),
        ("Inf2", 4, "went on"),
    ],
)
def test_a_rank_on_trn1_refuses_what_only_other_chips_can_join(tmp_path, monkeypatch, family, ranks, said):
    def choose(*_):
        raise DeviceMissing("went on")

    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/neuron3").touch()
    (facts := tmp_path / "sys/devices/virtual/neuron_device/neuron3/info/architecture").mkdir(parents=True)
    (facts / "instance_type").write_text(f"{family}\n")
    monkeypatch.setattr(cores, "instance_family", partial(cores.instance_family, tmp_path))
    monkeypatch.setattr(cores, "visible_cores", lambda: [0])
    monkeypatch.setattr(devices, "choose", choose)
    with pytest.raises(DeviceMissing, match=said):
        devices.open_backend("neuron", group=Rendezvous(0, ranks))


@pytest.mark.skipif(bool(installed("torch-neuronx")), reason="the Neuron SDK is installed")
def test_a_missing_sdk_is_an_error_and_not_a_quiet_move_to_the_cpu(monkeypatch):
    monkeypatch.setattr(cores, "visible_cores", lambda: [0])
    with pytest.raises(ConfigError, match=r"torch-neuronx.* not installed \(get the Neuron SDK") as raised:
        LLM(tiny("mistral"), skip_tokenizer_init=True, device="neuron")
    assert "xla-cpu" not in str(raised.value)


def test_a_pool_asks_ray_for_a_core_for_each_rank_unless_it_runs_on_the_cpu(monkeypatch):
    def pool(**keys):
        return AppSettings.parse({"model": "m", "pools": {"p": {"device": "neuron", **keys}}}).pools["p"]

    def placement(**keys):
        return inventory.placement_options(pool(**keys), inventory.platform_for(pool(**keys)))

    assert placement()["ray_actor_options"]["resources"] == {"neuron_cores": 1}
    bundles = placement(tensor_parallel_size=2)["placement_group_bundles"]
    assert [bundle.get("neuron_cores") for bundle in bundles] == [None, 1, 1]
    assert "neuron" not in str(placement(tensor_parallel_size=2, attention_backend="xla-cpu"))
    monkeypatch.setattr(inventory.ray, "cluster_resources", lambda: {"neuron_cores": 1})
    monkeypatch.setattr(inventory, "can_add_nodes", lambda: False)
    monkeypatch.setattr(
        inventory.ray, "nodes", lambda: [{"Alive": True, "NodeID": "a", "Resources": {"neuron_cores": 1}}]
    )
    monkeypatch.setattr(inventory.ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: "a"))
    neuron = inventory.platform_for(pool(device="auto"))
    assert neuron.name == "neuron"
    with pytest.raises(ConfigError, match="needs 2 neuron_cores, but the Ray cluster has 1"):
        inventory.check_resources({"p": (pool(tensor_parallel_size=2), neuron)})


@pytest.mark.parametrize(
    ("name", "config", "figures"),
    [
        ("mistral-neuron", MISTRAL, ["Pool inf2: neuron", "at most 6.8GiB a rank"]),
        ("mixed", MISTRAL, ["Pool gpu: cuda", "Pool inf2: neuron", "Pool cpu: cpu"]),
        ("qwen-openvino", QWEN, ["Pool main: openvino", "3.7GiB", "KV per token  212.5KiB"]),
    ],
)
def test_plan_needs_none_of_the_devices(tmp_path, monkeypatch, capsys, name, config, figures):
    monkeypatch.setattr("kvferry.kernels.platform.usable_memory", lambda: 64 << 30)
    (tmp_path / "config.json").write_text(json.dumps(config | {"sliding_window": None}))
    args = ServeFile.of(str(ROOT / "configs" / f"{name}.yaml")).args | {"model": str(tmp_path)}
    assert print_plan(AppSettings.parse(args), gpu_memory=24 << 30) == 0
    printed = capsys.readouterr().out
    assert [figure for figure in figures if figure not in printed] == [], printed
