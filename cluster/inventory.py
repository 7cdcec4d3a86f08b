"""What a pool asks Ray for, and whether the cluster has it."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvferry.cluster.config import PoolSettings
from kvferry.engine.errors import ConfigError
from kvferry.kernels.platform import Platform
from kvferry.kernels.platforms import choose_platform

TOKEN_CPU = 0.001  # a bundle can't be empty

logger = logging.getLogger(__name__)


def platform_for(pool: PoolSettings) -> Platform:
    """`auto` is the cluster's affair: the node that builds the graph may have no GPU."""
    return choose_platform(pool.engine.device, pool.engine.attention_backend, _is_in_cluster)


def _is_in_cluster(platform: Platform) -> bool:
    """Ray counts a device whether or not it can be used. Only a replica there can tell that of another node's."""
    resource, here = platform.ray_resource, ray.get_runtime_context().get_node_id()
    holders = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]
    return any(node != here for node in holders) or (not platform.warns() and bool(holders))


def device_memory(name: str, pool: PoolSettings, platform: Platform) -> int:
    """Of the smallest device that this pool's ranks may be placed on."""
    if platform.in_host_memory:
        return platform.memory(0, 1)
    wanted = rank_resources(pool, platform).keys()
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and wanted <= node["Resources"].keys()]
    if not nodes:
        raise ConfigError(
            f"Pool '{name}' has tensor_parallel_size: auto, but the Ray cluster has no {platform.ray_resource} to "
            "measure. Add a node with one, set device to cpu, or set the number that `kvferry plan` shows."
        )
    # It reserves no device, since an older version of the application may hold them all.
    unhidden = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    measure = ray.remote(num_cpus=0, max_calls=1, runtime_env=unhidden)(_first_device_memory)
    places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
    try:
        return int(min(ray.get([measure.options(scheduling_strategy=each).remote(platform) for each in places])))
    except RayTaskError as error:
        raise ConfigError(f"Pool '{name}' can't measure its devices: {error.cause}") from None


def _first_device_memory(platform: Platform) -> int:
    return platform.memory(0, 1)


def rank_resources(pool: PoolSettings, platform: Platform) -> dict[str, float]:
    device = {platform.ray_resource: 1.0} if platform.ray_resource else {}
    return {name: amount for name, amount in {"CPU": pool.num_cpus, **device, **pool.resources}.items() if amount}


def placement_options(pool: PoolSettings, platform: Platform) -> dict[str, Any]:
    """A lone rank lives in its replica's process. Several are actors, placed with it and on one node if they fit."""
    rank = rank_resources(pool, platform)
    if pool.engine.in_one_process:
        total = {name: amount * pool.engine.tensor_parallel_size for name, amount in rank.items()}
        actor = {"num_cpus": total.pop("CPU", 0), "num_gpus": total.pop("GPU", 0), "resources": total}
        return {"ray_actor_options": actor}
    bundles = [{"CPU": TOKEN_CPU}, *[{"CPU": TOKEN_CPU} | rank] * pool.engine.tensor_parallel_size]
    return {
        "ray_actor_options": {"num_cpus": 0},
        "placement_group_bundles": bundles,
        "placement_group_strategy": "PACK",
    }


def frontend_options(resources: Mapping[str, float]) -> dict[str, Any]:
    """Left to Serve, an ingress may land beside an engine, where it keeps the node up and dies with it."""
    if not resources:
        return {}
    return {"ray_actor_options": {"num_cpus": 0, "resources": dict(resources)}, "max_replicas_per_node": 1}


def check_resources(pools: Mapping[str, tuple[PoolSettings, Platform]]) -> None:
    """Serve would wait for ever for resources that will never come. Each pool comes with its platform."""
    total, starting = ray.cluster_resources(), Counter[str]()
    for name, (pool, platform) in pools.items():
        for resource, amount in rank_resources(pool, platform).items():
            one = amount * pool.engine.tensor_parallel_size
            starting[resource] += one * pool.min_replicas  # type: ignore[assignment]
            needed, present = max(one, starting[resource]), total.get(resource, 0)
            if needed <= present:
                continue
            lack = (
                f"With pool '{name}' the application needs {needed:g} {resource}, but the Ray cluster has {present:g}."
            )
            if not can_add_nodes():
                remedy = "Set device to cpu, lower" if resource == platform.ray_resource else "Lower"
                raise ConfigError(f"{lack} {remedy} tensor_parallel_size or min_replicas, or add nodes.")
            logger.warning("%s Waiting for the autoscaler to add nodes.", lack)


def can_add_nodes() -> bool:
    """KubeRay marks its pods; Ray's own launcher leaves the cluster's config, with its node types, on the head."""
    if "RAY_CLUSTER_NAME" in os.environ and "KUBERNETES_SERVICE_HOST" in os.environ:
        return True
    try:
        with open(os.path.expanduser("~/ray_bootstrap_config.yaml")) as config:
            return "available_node_types" in config.read()
    except OSError:
        return False
