"""Settles an application's settings into a blueprint for each pool."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kvferry.cluster.config import AppSettings
from kvferry.deployments.openai.api import ServedModel
from kvferry.deployments.text_work import TextSpec
from kvferry.engine.errors import ConfigError
from kvferry.engine.execution.sizing import size_cache, usual_host_kv
from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.models.embedding import read_embedding_config
from kvferry.engine.models.source import ModelSource
from kvferry.engine.text.tokenizer import Tokenizer
from kvferry.engine.text.tools import FORMATS, format_of

UNLIMITED = 1 << 60


def anchored(settings: AppSettings) -> AppSettings:
    """With absolute paths: a replica has another working folder, and may have another home."""

    def absolute(path: str) -> str:
        return str(Path(path).expanduser().absolute())

    model = absolute(settings.model) if ModelSource(settings.model).is_folder else settings.model
    folder = settings.cache.disk_dir
    cache = settings.cache.model_copy(update={"disk_dir": folder and absolute(folder)})
    return settings.model_copy(update={"model": model, "cache": cache})


def describe_model(
    settings: AppSettings, blueprint: Blueprint, tokenizer: Tokenizer, context: int
) -> tuple[ServedModel, TextSpec]:
    """What the API and its text work need to know."""
    spec = blueprint.spec
    limits, embedding = blueprint.limits(context, tokenizer.eos_ids), read_embedding_config(blueprint.source)
    tool_format = format_of(tokenizer.template) if settings.tool_call_format == "auto" else settings.tool_call_format
    markers = {token: text for token, text in tokenizer.special_tokens.items() if text in FORMATS[tool_format].markers}
    model = ServedModel(settings, limits, spec.embedding_size or spec.hidden_size, embedding, tool_format, markers)
    return model, TextSpec(blueprint.source, settings.chat_template, limits, embedding, tool_format)


def pool_blueprints(settings: AppSettings, devices: Mapping[str, str]) -> dict[str, Blueprint]:
    """All get one revision and one `max_model_len`, so that a stream can move between any two."""
    blueprints, contexts = {}, []
    for name, pool in settings.pools.items():
        try:
            blueprint = Blueprint.of(settings.model, pool.engine.model_copy(update={"device": devices[name]}))
            # A GPU's memory is known only to its replica, which refuses to start if the context doesn't fit.
            kv_bytes = usual_host_kv(blueprint) if blueprint.in_host_memory else UNLIMITED
            contexts.append(size_cache(blueprint, kv_bytes)[1])
        except ConfigError as error:
            raise ConfigError(f"Pool '{name}': {error}" if len(settings.pools) > 1 else str(error)) from None
        blueprints[name] = blueprint
    source = next(iter(blueprints.values())).source
    return {
        name: replace(each, source=source, settings=each.settings.model_copy(update={"max_model_len": min(contexts)}))
        for name, each in blueprints.items()
    }
