"""Settles an application's settings into a resolved config for each pool."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from kvferry.cluster.config import AppSettings
from kvferry.deployments.processing.model import UNKNOWN_FORMAT, ServedModel
from kvferry.engine.errors import ConfigError
from kvferry.engine.execution.parallelism import with_fewest_ranks
from kvferry.engine.execution.sizing import size_cache
from kvferry.engine.loading.embedding import read_embedding_config
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.lora.peft import check_adapter
from kvferry.engine.lora.targets import base_modules
from kvferry.engine.settings import AUTO_RANKS
from kvferry.engine.text.tokenizer import Tokenizer
from kvferry.engine.text.tools import FormatName, ReasoningName, format_of, markers_of, reasoning_of
from kvferry.kernels.platform import Platform

UNLIMITED = 1 << 60

logger = logging.getLogger(__name__)


def with_ranks(settings: AppSettings, platforms: Mapping[str, Platform]) -> AppSettings:
    """With a number for each `tensor_parallel_size: auto`, from the devices of the Ray cluster."""
    from kvferry.cluster.inventory import device_memory  # `kvferry batch` imports this file, and needs no Ray

    pools = dict(settings.pools)
    for name, pool in settings.pools.items():
        if pool.engine.tensor_parallel_size == AUTO_RANKS:
            memory = device_memory(name, pool, platforms[name])
            one = ResolvedConfig.of(settings.model, pool.engine.model_copy(update={"device": platforms[name].name}))
            ranks = {"tensor_parallel_size": len(with_fewest_ranks(one, memory).shards)}
            pools[name] = pool.model_copy(update={"engine": pool.engine.model_copy(update=ranks)})
    return settings.model_copy(update={"pools": pools})


def describe_model(settings: AppSettings, resolved: ResolvedConfig, tokenizer: Tokenizer, context: int) -> ServedModel:
    spec = resolved.spec
    limits, embedding = resolved.limits(context, tokenizer.eos_ids), read_embedding_config(resolved.source)
    tool_format, reasoning_format = choose_formats(settings, tokenizer.template)
    texts = markers_of(tool_format, reasoning_format)
    markers = {token: text for token, text in tokenizer.special_tokens.items() if any(text in each for each in texts)}
    source, size = resolved.tokenizer_source, spec.output_size
    model = ServedModel(settings, source, limits, size, embedding, tool_format, reasoning_format, markers)
    if not resolved.settings.enable_lora:
        return model
    base = base_modules(settings.model, spec, resolved.settings)
    adapters = {each.name: check_adapter(each.name, each.path, base, keep_copy=True) for each in settings.lora_modules}
    return replace(model, base_modules=base, adapters=adapters)


def choose_formats(settings: AppSettings, template: str) -> tuple[FormatName | None, ReasoningName | None]:
    calls = format_of(template) if settings.tool_call_format == "auto" else settings.tool_call_format
    if calls is None:
        logger.warning(UNKNOWN_FORMAT)
    if settings.reasoning_format == "none":
        return calls, None
    reasoning = reasoning_of(template) if settings.reasoning_format == "auto" else settings.reasoning_format
    if reasoning and (reasoning == "harmony") != (calls == "harmony"):
        raise ConfigError(
            f"tool_call_format is {calls or 'unknown'} and reasoning_format is {reasoning}, but Harmony shapes a whole "
            "reply. Set both to harmony, or neither."
        )
    return calls, reasoning


def resolve_pools(settings: AppSettings, platforms: Mapping[str, Platform]) -> dict[str, ResolvedConfig]:
    """All get one revision and one `max_model_len`, so that a stream can move between any two."""
    configs, contexts = {}, []
    for name, pool in settings.pools.items():
        try:
            resolved = ResolvedConfig.of(
                settings.model, pool.engine.model_copy(update={"device": platforms[name].name})
            )
            # A GPU's memory is known only to its replica, which refuses to start if the context doesn't fit.
            kv_bytes = resolved.platform.default_kv_bytes if resolved.platform.in_host_memory else UNLIMITED
            contexts.append(size_cache(resolved, kv_bytes)[1])
        except ConfigError as error:
            raise ConfigError(f"Pool '{name}': {error}" if len(settings.pools) > 1 else str(error)) from None
        configs[name] = resolved
    source = next(iter(configs.values())).source
    return {
        name: replace(each, source=source, settings=each.settings.model_copy(update={"max_model_len": min(contexts)}))
        for name, each in configs.items()
    }
