"""Whether a model fits its device, and how large a KV cache that leaves."""

import bisect
import logging
from dataclasses import replace

from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.lora.targets import slot_parameters
from kvferry.engine.settings import EngineSettings
from kvferry.engine.sizes import GIB, format_size
from kvferry.kernels.contract import MemoryUse

LEAST_HEAD_ROWS = 64  # so that a prompt is scored in few parts
SPARE_SNAPSHOTS = 64  # slots that are of use beyond two for each sequence
GPU_RESERVE = GIB // 4  # left free whatever the settings: for swap's stages, and kernels that load later

logger = logging.getLogger(__name__)


def head_rows(settings: EngineSettings) -> int:
    """The most rows whose logits are held at once, which covers all that a step can sample."""
    sampled = settings.max_num_seqs * (1 + settings.speculative_tokens)
    return min(settings.max_num_batched_tokens, max(sampled, LEAST_HEAD_ROWS))


def kv_memory(resolved: ResolvedConfig, memory: int, measured: MemoryUse | None = None) -> int:
    """A rank's default KV memory, given all the memory of its GPU, or its share of the host's.

    Without a measured peak, the activations are estimated.
    """
    settings, spec, weights = resolved.settings, resolved.spec, max(resolved.all_weight_bytes)
    weights += slot_parameters(spec, resolved.shards[0], settings) * resolved.dtype.itemsize
    usable = memory if resolved.platform.in_host_memory else int(memory * settings.gpu_memory_utilization)
    shard, tokens = resolved.shards[0], settings.max_num_batched_tokens
    left = usable - weights - _activation_bytes(resolved, head_rows(settings))
    if resolved.draft:
        left -= _activation_bytes(resolved.draft, min(tokens, settings.max_num_seqs))
    if resolved.platform.holds_scores:
        left -= 2 * 4 * resolved.needs(shard).heads * tokens * (settings.max_model_len or spec.context)
    if measured:
        usable = max(0, min(usable, measured.peak + measured.spare - GPU_RESERVE))  # others may be using the GPU
        left = usable - measured.peak
    if left <= 0:
        remedy = "Use a machine with more memory"
        if not resolved.platform.in_host_memory:
            halve = ", set dtype to a 16-bit type" if resolved.dtype.itemsize > 2 else ""
            remedy = f"Raise tensor_parallel_size or gpu_memory_utilization{halve}"
        raise ConfigError(
            f"'{resolved.source.model}' doesn't fit: a rank's weights take {format_size(weights)}, and it has "
            f"{format_size(usable)} of {resolved.platform.name} memory for weights, activations and KV. "
            f"{remedy}, or use a smaller model."
        )
    slots = settings.num_state_slots or bool(settings.num_kv_blocks)  # a model with recurrent state needs one
    blocks = settings.num_kv_blocks or 0
    asked = settings.kv_cache_size or blocks * resolved.all_block_bytes + slots * resolved.slot_bytes
    if asked > left:
        counts = [name for name in ("num_kv_blocks", "num_state_slots") if getattr(settings, name)]
        setting = "kv_cache_size" if settings.kv_cache_size else " or ".join(counts)
        raise ConfigError(
            f"The KV cache would take {format_size(asked)} a rank, but the weights leave {format_size(left)} of "
            f"{resolved.platform.name} memory. Lower {setting}."
        )
    # A CPU shares its memory with everything else on the host.
    return min(resolved.platform.default_kv_bytes, left // 2) if resolved.platform.in_host_memory else left


def size_cache(resolved: ResolvedConfig, default_bytes: int, quiet: bool = False) -> tuple[CacheLayout, int]:
    """The cache's layout and `max_model_len`. Any sequence of that length fits, so none can wait for ever."""
    settings, block_bytes = resolved.settings, resolved.all_block_bytes
    kv_bytes = default_bytes if settings.kv_cache_size is None else settings.kv_cache_size
    layout = CacheLayout(settings.block_size, resolved.groups.specs, 0, 0, settings.max_num_batched_tokens)
    slots, swap_slots, slot_bytes = 0, 0, resolved.slot_bytes
    if slot_bytes:
        # Blocks that the settings ask for come first.
        promised = (settings.num_kv_blocks or layout.peak_blocks(settings.max_model_len or 0)) * block_bytes
        slots = _count_slots(resolved, min(kv_bytes // 2, kv_bytes - promised))
        swap_slots = settings.swap_space // 2 // slot_bytes
    layout = replace(
        layout,
        num_blocks=settings.num_kv_blocks or max(0, kv_bytes - slots * slot_bytes) // block_bytes,
        num_swap_blocks=(settings.swap_space - swap_slots * slot_bytes) // resolved.block_bytes,
        num_slots=slots,
        num_swap_slots=swap_slots,
    )
    wanted = settings.max_model_len or resolved.spec.context
    fits = bisect.bisect_right(range(1, wanted + 1), layout.num_blocks, key=layout.peak_blocks)
    if fits < wanted:
        remedy = _remedy(resolved, layout.peak_blocks(wanted))
        if settings.max_model_len or not fits:
            raise ConfigError(
                f"The KV cache holds {fits:,} tokens but max_model_len is {wanted:,}. "
                f"Raise {remedy} or lower max_model_len."
            )
        if not quiet:
            limit = f"The KV cache limits the context to {fits:,} tokens"
            logger.warning("%s. For the model's %s, raise %s.", limit, f"{wanted:,}", remedy)
    return layout, fits


def _activation_bytes(resolved: ResolvedConfig, sampled_rows: int) -> int:
    spec, shard = resolved.spec, resolved.shards[0]
    per_row = max(sum(part.activation_width(shard) for part in layer) for layer in spec.layers) + 4 * spec.hidden_size
    return 4 * resolved.settings.max_num_batched_tokens * per_row + 3 * 4 * sampled_rows * spec.vocab_size


def _count_slots(resolved: ResolvedConfig, share: int) -> int:
    """Of recurrent state, given the bytes that they may take by default."""
    settings = resolved.settings
    useful = 2 * settings.max_num_seqs + SPARE_SNAPSHOTS
    return settings.num_state_slots or max(1, min(useful, share // resolved.slot_bytes))


def _remedy(resolved: ResolvedConfig, blocks: int) -> str:
    """What to raise, so that the cache has this many blocks."""
    if resolved.settings.num_kv_blocks:
        return f"num_kv_blocks to {blocks:,}"
    size = blocks * resolved.all_block_bytes
    if not resolved.slot_bytes:
        return f"kv_cache_size to {format_size(size)}"
    slots = _count_slots(resolved, size + resolved.slot_bytes)
    size += slots * resolved.slot_bytes
    return f"kv_cache_size to {format_size(size)} (with recurrent state for num_state_slots = {slots:,})"
