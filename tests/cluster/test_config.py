import pytest

from kvferry.cluster import inventory
from kvferry.cluster.config import AppSettings, PoolSettings
from kvferry.engine import ConfigError
from kvferry.kernels.platforms import PLATFORMS


def parse(**args):
    return AppSettings.parse({"model": "m"} | args)


def test_a_pool_overrides_the_shared_engine_settings():
    pools = parse(
        engine={"block_size": 32, "kv_cache_size": 1}, pools={"a": None, "b": {"num_kv_blocks": 9, "min_replicas": 3}}
    ).pools
    assert [(each.engine.block_size, each.engine.kv_cache_size, each.max_replicas) for each in pools.values()] == [
        (32, 1 << 30, 1),
        (32, None, 3),
    ]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"pool": {}}, "Did you mean 'pools'"),
        ({"engine": {"dtyp": "half"}}, "engine: There is no setting 'dtyp'. Did you mean 'dtype'"),
        ({"pools": {"a": {"max_replica": 2}}}, "pools.a: .*Did you mean 'max_replicas'"),
        ({"pools": {"a": {"max_model_len": 99}}}, "must be the same in every pool"),
        ({"pools": {"a": {"min_replicas": 3, "max_replicas": 2}}}, r"pools.a: min_replicas \(3\) is above"),
        ({"pools": {"a": {"role": "prefill"}}}, "No pool does the decode"),
        ({"pools": {"a": {"overflow": True}}}, "without being overflow"),
        ({"cache": {"disk_dir": "/cache"}}, "needs both disk_dir and disk_size"),
    ],
)
def test_a_mistake_is_named(args, message):
    with pytest.raises(ConfigError, match=message):
        parse(**args)


def test_absent_gpus_are_an_error_unless_the_cluster_can_add_nodes(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("ray.cluster_resources", lambda: {"CPU": 8, "GPU": 1})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_CLUSTER_NAME", raising=False)
    pools = {"gpu": (PoolSettings.parse({"engine": {"tensor_parallel_size": 2}}), PLATFORMS["cuda"])}
    with pytest.raises(ConfigError, match="needs 2 GPU, but the Ray cluster has 1. Set device to cpu"):
        inventory.check_resources(pools)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("available_node_types: {}\n")
    inventory.check_resources(pools)
    assert "Waiting for the autoscaler to add nodes" in caplog.text
