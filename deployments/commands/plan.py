"""`kvferry plan`: what a model needs on each pool, from its config alone."""

from kvferry.cluster.config import AppSettings, PoolSettings
from kvferry.engine.errors import ConfigError
from kvferry.engine.execution.sizing import kv_memory, size_cache
from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.weights import WeightMap
from kvferry.engine.sizes import format_size
from kvferry.kernels.host import usable_memory
from kvferry.kernels.neuron.cores import CORE_MEMORY


def print_plan(settings: AppSettings, gpu_memory: int | None) -> int:
    """Returns 1 if a pool can't run."""
    status = 0
    for number, (name, pool) in enumerate(settings.pools.items()):
        device = "cuda" if pool.engine.device == "auto" and gpu_memory else pool.engine.device
        blueprint = Blueprint.of(settings.model, pool.engine.model_copy(update={"device": device}))
        if number == 0:
            spec = blueprint.spec
            billions = WeightMap(spec, Shard.of(spec)).parameters / 1e9
            print(
                f"{settings.model}: {billions:.3g} billion parameters, {spec.layers} layers, context {spec.context:,}"
            )
        ranks = len(blueprint.shards)
        dtype = str(blueprint.dtype).removeprefix("torch.")
        print(f"\nPool {name}: {blueprint.device}, {dtype}, {ranks} rank(s) a replica")
        rows = _needs(blueprint)
        try:
            rows |= _capacity(blueprint, pool, gpu_memory)
        except ConfigError as error:
            rows["Can't run"], status = str(error), 1
        for label, value in rows.items():
            print(f"  {label:<14}{value}")
    return status


def _needs(blueprint: Blueprint) -> dict[str, str]:
    spec = blueprint.spec
    per_layer = 2 * spec.kv_heads * blueprint.kv_shape(blueprint.shards[0]).head_bytes
    per_token = format_size(per_layer * spec.layers)
    if window := max(window or 0 for window in spec.windows):
        per_token += f" inside the window of {window:,}, {format_size(per_layer * spec.windows.count(None))} beyond it"
    weights = blueprint.weight_bytes
    return {
        "Weights": f"{format_size(sum(weights))}, at most {format_size(max(weights))} a rank",
        "KV per token": per_token,
    }


def _capacity(blueprint: Blueprint, pool: PoolSettings, gpu_memory: int | None) -> dict[str, str]:
    of_accelerator = gpu_memory if blueprint.device == "cuda" else CORE_MEMORY
    memory = usable_memory() // len(blueprint.shards) if blueprint.in_host_memory else of_accelerator
    if memory is None:
        return {"KV cache": "add --gpu-memory, such as --gpu-memory 80GiB, to see it"}
    layout, context = size_cache(blueprint, kv_memory(blueprint, memory), quiet=True)
    tokens = layout.num_blocks // len(layout.windows) * layout.block_size
    sequences = layout.num_blocks // layout.peak_blocks(context)
    return {
        "KV cache": f"{format_size(layout.num_blocks * blueprint.block_bytes)} a rank, {tokens:,} tokens a replica",
        "Capacity": f"{sequences:,} sequences of {context:,} tokens a replica, "
        f"on {pool.min_replicas} to {pool.max_replicas} replicas",
    }
