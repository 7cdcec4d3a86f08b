"""Whether a model fits its device, and how large a KV cache that leaves."""

import bisect
import logging

from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.errors import ConfigError
from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.sizes import GIB, format_size
from kvferry.kernels.contract import MemoryUse
from kvferry.kernels.registry import XLA_CPU

CPU_KV_BYTES = 4 * GIB
XLA_CPU_KV_BYTES = GIB // 8  # it is allocated whole, and in 16 bits each step converts all of it
HEAD_ROWS = 64  # rows whose logits are held at once
GPU_RESERVE = GIB // 4  # left free whatever the settings: for swap's stages, and kernels that load later

logger = logging.getLogger(__name__)


def usual_host_kv(blueprint: Blueprint) -> int:
    return XLA_CPU_KV_BYTES if blueprint.settings.attention_backend == XLA_CPU else CPU_KV_BYTES


def kv_memory(blueprint: Blueprint, memory: int, measured: MemoryUse | None = None) -> int:
    """A rank's default KV memory, given all the memory of its GPU, or its share of the host's.

    Without a measured peak, the activations are estimated.
    """
    settings, spec, weights = blueprint.settings, blueprint.spec, max(blueprint.weight_bytes)
    usable = memory if blueprint.in_host_memory else int(memory * settings.gpu_memory_utilization)
    per_row = 4 * (3 * spec.mlp_size + 8 * spec.hidden_size)
    left = usable - weights - settings.max_num_batched_tokens * per_row - 3 * 4 * HEAD_ROWS * spec.vocab_size
    if blueprint.device == "neuron":  # its attention holds a layer's float32 scores and weights whole
        scores = len(blueprint.shards[0].heads) * settings.max_num_batched_tokens
        left -= 2 * 4 * scores * (settings.max_model_len or spec.context)
    if measured:
        usable = max(0, min(usable, measured.peak + measured.spare - GPU_RESERVE))  # others may be using the GPU
        left = usable - measured.peak
    if left <= 0:
        remedy = "Use a machine with more memory"
        if not blueprint.in_host_memory:
            halve = ", set dtype to a 16-bit type" if blueprint.dtype.itemsize > 2 else ""
            remedy = f"Raise tensor_parallel_size or gpu_memory_utilization{halve}"
        raise ConfigError(
            f"'{blueprint.source.model}' doesn't fit: a rank's weights take {format_size(weights)}, and it has "
            f"{format_size(usable)} of {blueprint.device} memory for weights, activations and KV. "
            f"{remedy}, or use a smaller model."
        )
    asked = settings.kv_cache_size or (settings.num_kv_blocks or 0) * blueprint.block_bytes
    if asked > left:
        raise ConfigError(
            f"The KV cache would take {format_size(asked)} a rank, but the weights leave {format_size(left)} of "
            f"{blueprint.device} memory. Lower {'kv_cache_size' if settings.kv_cache_size else 'num_kv_blocks'}."
        )
    # A CPU shares its memory with everything else on the host.
    return min(usual_host_kv(blueprint), left // 2) if blueprint.in_host_memory else left


def size_cache(blueprint: Blueprint, default_bytes: int, quiet: bool = False) -> tuple[CacheLayout, int]:
    """The cache's layout and `max_model_len`. Any sequence of that length fits, so none can wait for ever."""
    settings, block_bytes = blueprint.settings, blueprint.block_bytes
    kv_bytes = default_bytes if settings.kv_cache_size is None else settings.kv_cache_size
    layout = CacheLayout(
        block_size=settings.block_size,
        windows=blueprint.groups.windows,
        num_blocks=settings.num_kv_blocks or kv_bytes // block_bytes,
        num_swap_blocks=settings.swap_space // block_bytes,
        chunk=settings.max_num_batched_tokens,
    )
    wanted = settings.max_model_len or blueprint.spec.context
    fits = bisect.bisect_right(range(1, wanted + 1), layout.num_blocks, key=layout.peak_blocks)
    if fits < wanted:
        blocks = layout.peak_blocks(wanted)
        remedy = (
            f"num_kv_blocks to {blocks:,}"
            if settings.num_kv_blocks
            else f"kv_cache_size to {format_size(blocks * block_bytes)}"
        )
        if settings.max_model_len or not fits:
            raise ConfigError(
                f"The KV cache holds {fits:,} tokens but max_model_len is {wanted:,}. "
                f"Raise {remedy} or lower max_model_len."
            )
        if not quiet:
            logger.warning(
                "The KV cache limits the context to %s tokens. For the model's %s, raise %s.",
                f"{fits:,}",
                f"{wanted:,}",
                remedy,
            )
    return layout, fits
