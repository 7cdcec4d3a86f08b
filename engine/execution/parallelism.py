"""Settles `tensor_parallel_size: auto`: the fewest devices that hold the weights and a useful cache."""

import logging

from kvferry.engine.errors import ConfigError
from kvferry.engine.execution.sizing import kv_memory, size_cache
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.sizes import format_size
from kvferry.kernels.platform import DeviceMissing

USEFUL_TOKENS = 32_768  # in the cache, or else this many sequences of the whole context
USEFUL_SEQUENCES = 4
MOST_RANKS = 64

logger = logging.getLogger(__name__)


def with_fewest_ranks(resolved: ResolvedConfig, memory: int) -> ResolvedConfig:
    """`memory` is that of one device. `resolved` is for one rank."""
    if resolved.platform.in_host_memory:  # more ranks would share the same memory
        return resolved
    problem = f"its weights alone take {format_size(resolved.weight_bytes[0])}"
    for ranks in range(max(1, resolved.weight_bytes[0] // memory), MOST_RANKS + 1):  # sizing each number is slow
        try:
            split = resolved.split(ranks)
        except ConfigError:  # the model or the device doesn't allow this number
            continue
        try:
            if _has_useful_cache(split.sized_for(memory), memory):
                logger.info("tensor_parallel_size is %d, for devices of %s.", ranks, format_size(memory))
                return split
            problem = "its cache would be too small to be of use"
        except ConfigError as error:
            problem = str(error).rstrip(".")
    raise ConfigError(
        f"No tensor_parallel_size fits '{resolved.source.model}' on devices of {format_size(memory)}. "
        f"With the most ranks that it allows: {problem}."
    )


def _has_useful_cache(resolved: ResolvedConfig, memory: int) -> bool:
    settings = resolved.settings
    layout, _ = size_cache(resolved, kv_memory(resolved, memory), quiet=True)
    if settings.kv_cache_size or settings.num_kv_blocks:  # it is as large as the user wants
        return True
    useful = min(USEFUL_TOKENS, USEFUL_SEQUENCES * (settings.max_model_len or resolved.spec.context))
    return layout.num_blocks // len(layout.groups) * layout.block_size >= useful


def for_this_host(resolved: ResolvedConfig) -> ResolvedConfig:
    try:
        return with_fewest_ranks(resolved, resolved.platform.memory(0, 1))
    except DeviceMissing as error:
        raise ConfigError(str(error)) from None
