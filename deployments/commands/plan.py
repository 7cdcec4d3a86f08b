"""`kvferry plan`: what a model needs on each pool, from its config alone."""

from kvferry.cluster.config import AppSettings, PoolSettings
from kvferry.engine.errors import ConfigError
from kvferry.engine.execution.parallelism import with_fewest_ranks
from kvferry.engine.execution.sizing import kv_memory, size_cache
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.weights import WeightMap
from kvferry.engine.settings import AUTO_RANKS
from kvferry.engine.sizes import format_size
from kvferry.kernels.cuda.platform import CUDA


def print_plan(settings: AppSettings, gpu_memory: int | None) -> int:
    """Returns 1 if a pool can't run."""
    status = 0
    for number, (name, pool) in enumerate(settings.pools.items()):
        device = CUDA.name if pool.engine.device == "auto" and gpu_memory else pool.engine.device
        resolved = ResolvedConfig.of(settings.model, pool.engine.model_copy(update={"device": device}))
        memory = gpu_memory if resolved.platform.is_gpu else resolved.platform.memory(0, len(resolved.shards))
        if memory and pool.engine.tensor_parallel_size == AUTO_RANKS:
            resolved = with_fewest_ranks(resolved, memory)
        resolved = resolved.sized_for(memory) if memory else resolved
        if number == 0:
            spec = resolved.spec
            billions, layers = WeightMap(spec, Shard()).parameters / 1e9, len(spec.layers)
            print(f"{settings.model}: {billions:.3g} billion parameters, {layers} layers, context {spec.context:,}")
        ranks = len(resolved.shards)
        dtype = str(resolved.dtype).removeprefix("torch.")
        print(f"\nPool {name}: {resolved.platform.name}, {dtype}, {ranks} rank(s) a replica")
        rows = _needs(resolved)
        try:
            rows |= _capacity(resolved, pool, memory)
        except ConfigError as error:
            rows["Can't run"], status = str(error), 1
        for label, value in rows.items():
            print(f"  {label:<14}{value}")
    return status


def _needs(resolved: ResolvedConfig) -> dict[str, str]:
    caches, shape = [layer.mixer.cache for layer in resolved.spec.layers], resolved.kv_shape(Shard())
    per_layer = 2 * shape.kv_heads * shape.head_bytes
    per_token = format_size(per_layer * len(caches))
    if window := max(cache.window or 0 for cache in caches):
        beyond = per_layer * sum(cache.keeps_all for cache in caches)
        per_token += f" inside the window of {window:,}, {format_size(beyond)} beyond it"
    weights = resolved.weight_bytes
    return {
        "Weights": f"{format_size(sum(weights))}, at most {format_size(max(weights))} a rank",
        "KV per token": per_token,
    }


def _capacity(resolved: ResolvedConfig, pool: PoolSettings, memory: int | None) -> dict[str, str]:
    if memory is None:
        return {"KV cache": "add --gpu-memory, such as --gpu-memory 80GiB, to see it"}
    layout, context = size_cache(resolved, kv_memory(resolved, memory), quiet=True)
    tokens = layout.num_blocks // len(layout.groups) * layout.block_size
    sequences = layout.num_blocks // layout.peak_blocks(context)
    return {
        "KV cache": f"{format_size(layout.num_blocks * resolved.block_bytes)} a rank, {tokens:,} tokens a replica",
        "Capacity": f"{sequences:,} sequences of {context:,} tokens a replica, "
        f"on {pool.min_replicas} to {pool.max_replicas} replicas",
    }
