"""`kvferry plan`: what a model needs on each pool, from its config alone."""

from kvferry.cluster.config import AppSettings, PoolSettings
from kvferry.engine.errors import ConfigError
from kvferry.engine.execution.parallelism import with_fewest_ranks
from kvferry.engine.execution.sizing import kv_memory, size_cache
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.spec import ModelSpec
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
            print(f"{settings.model}: {_summary(resolved.spec)}")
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


def _summary(spec: ModelSpec) -> str:
    weights = WeightMap(spec, Shard())
    active = f" ({weights.active_parameters / 1e9:.3g} billion active)" if weights.stacks else ""
    recurrent = f" ({len(spec.delta_nets)} recurrent)" if spec.delta_nets else ""
    parameters = f"{weights.parameters / 1e9:.3g} billion parameters{active}"
    return f"{parameters}, {len(spec.layers)} layers{recurrent}, context {spec.context:,}"


def _needs(resolved: ResolvedConfig) -> dict[str, str]:
    groups, weights = resolved.groups.specs, resolved.weight_bytes
    per_group = sum(shape.block_bytes for shape in resolved.kv_shapes(Shard())) // resolved.settings.block_size
    per_token = format_size(per_group * len(groups))
    if window := max(group.window or 0 for group in groups):
        beyond = per_group * sum(group.keeps_all for group in groups)
        per_token += f" inside the window of {window:,}, {format_size(beyond)} beyond it"
    rows = {
        "Weights": f"{format_size(sum(weights))}, at most {format_size(max(weights))} a rank",
        **_quantization(resolved),
        "KV per token": per_token,
    }
    if state := resolved.state_shape(Shard()):
        rows["State"] = f"{format_size(state.slot_bytes)} for each sequence or snapshot"
    if draft := resolved.draft:
        kv = sum(shape.block_bytes for shape in draft.kv_shapes(Shard())) * len(groups) // resolved.settings.block_size
        size = format_size(sum(draft.weight_bytes))
        rows["Draft"] = f"{size} more of weights, {format_size(kv)} more of KV per token"
    return rows


def _quantization(resolved: ResolvedConfig) -> dict[str, str]:
    method = resolved.settings.quantization or (resolved.quantization and resolved.quantization.method)
    if resolved.footprints:
        kinds = {packing.element.removeprefix("u") for each in resolved.footprints for _, packing in each.packings}
        return {"Quantization": f"{method}, kept in {' and '.join(sorted(kinds))}"} if kinds else {}
    if resolved.settings.quantization:
        return {"Quantization": f"{method}, rounded as it loads"}
    return {"Quantization": f"{method}, widened as it loads"} if method else {}


def _capacity(resolved: ResolvedConfig, pool: PoolSettings, memory: int | None) -> dict[str, str]:
    if memory is None:
        return {"KV cache": "add --gpu-memory, such as --gpu-memory 80GiB, to see it"}
    layout, context = size_cache(resolved, kv_memory(resolved, memory), quiet=True)
    tokens = layout.num_blocks // len(layout.groups) * layout.block_size
    sequences = layout.num_blocks // layout.peak_blocks(context)
    size = format_size(layout.num_blocks * resolved.all_block_bytes)
    rows = {"KV cache": f"{size} a rank, {tokens:,} tokens a replica"}
    if layout.num_slots:
        size = format_size(layout.num_slots * resolved.slot_bytes)
        rows["State cache"] = f"{size} a rank, {layout.num_slots:,} slots for sequences and snapshots"
        sequences = min(sequences, layout.most_running)
    replicas = f"{pool.min_replicas} to {pool.max_replicas} replicas"
    return rows | {"Capacity": f"{sequences:,} sequences of {context:,} tokens a replica, on {replicas}"}
