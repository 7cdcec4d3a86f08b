"""Finds the model that drafts for another, and refuses one that can't."""

from dataclasses import replace
from typing import Any, NamedTuple

from kvferry.engine.cache.spec import BlockShape, CacheSpec, LayerGroups, SharedKV
from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.schemes.base import Quantization
from kvferry.engine.loading.source import ModelSource
from kvferry.engine.models.families import HYBRIDS
from kvferry.engine.models.layers.attention import AttentionSpec
from kvferry.engine.models.mtp import MtpSpec
from kvferry.engine.models.spec import ModelSpec

MOST_RENAMED = 0.01  # of the tokens: fine-tuning gives spare ones new names


class DraftModel(NamedTuple):
    """What a draft doesn't take from its target."""

    source: ModelSource
    spec: ModelSpec
    quantization: Quantization | None  # the checkpoint's
    rounding: str | None  # its `quantization` setting


def mtp_spec(model: str, config: Any, spec: ModelSpec) -> MtpSpec:
    layers = getattr(config, "mtp_num_hidden_layers", 1)  # Qwen3-Next's config doesn't count its one
    if config.model_type not in HYBRIDS or not layers:
        raise ConfigError(
            f"'{model}' has no multi-token-prediction layer that kvferry can run: only Qwen3.5 and Qwen3-Next do. "
            "Use a draft model, or the method ngram."
        )
    if layers != 1 or getattr(config, "mtp_use_dedicated_embeddings", False):
        raise ConfigError(
            f"'{model}' has several multi-token-prediction layers, or embeddings for them, and kvferry runs one that "
            "shares the model's. Use a draft model, or the method ngram."
        )
    return MtpSpec.of(spec)


def check_draft(source: ModelSource, spec: ModelSpec, tokenizer: ModelSource, target: ModelSpec) -> None:
    """`tokenizer` is the target's. Models with one tokenizer may pad their vocabularies to different sizes."""
    if not spec.generates:
        raise ConfigError(f"'{source.model}' has no head, so it can't draft. Use a model that generates text.")
    if spec.delta_nets:
        raise ConfigError(
            f"'{source.model}' has recurrent layers, which can't take back a wrong draft. "
            "Use a model without them, or the method mtp."
        )
    ours, theirs = _vocabulary(source), _vocabulary(tokenizer)
    if ours and theirs:
        renamed = len({token for token, _ in ours ^ theirs})
        problem = f"{renamed:,} token ids stand for other text" if renamed > MOST_RENAMED * len(theirs) else None
    else:
        sizes = f"it has {spec.vocab_size:,} tokens, not {target.vocab_size:,}"
        problem = sizes if spec.vocab_size != target.vocab_size else None
    if problem:
        raise ConfigError(
            f"'{source.model}' has another vocabulary than '{tokenizer.model}': {problem}. "
            "Use a draft model with the same tokenizer."
        )


def widest_group(groups: tuple[CacheSpec, ...]) -> int:
    """The target's layer group that keeps the most tokens. The draft uses its block table."""
    return max(range(len(groups)), key=lambda group: groups[group].window or float("inf"))


def within_window(spec: ModelSpec, target: ModelSpec) -> ModelSpec:
    """A draft sees no further back than the target keeps blocks."""
    if not all(each.window for each in target.attention):
        return spec
    window, layers = max(each.window or 0 for each in target.attention), []
    for layer in spec.layers:
        assert isinstance(layer.mixer, AttentionSpec)
        layers.append(layer._replace(mixer=replace(layer.mixer, window=min(layer.mixer.window or window, window))))
    return replace(spec, layers=tuple(layers))


def draft_groups(spec: ModelSpec) -> LayerGroups:
    """All layers go by one table, so each shape of heads is one group, with a store of its own."""
    counts: dict[CacheSpec, int] = {}
    places: list[tuple[int, int]] = []
    for each in spec.attention:
        if isinstance(each.cache, SharedKV):
            places.append(places[each.cache.layer])
            continue
        heads = CacheSpec(each.kv_heads, each.head_dim)
        counts[heads] = counts.get(heads, 0) + 1
        places.append((list(counts).index(heads), counts[heads] - 1))
    shapes = tuple(BlockShape(count, heads.kv_heads, heads.head_dim) for heads, count in counts.items())
    return LayerGroups(tuple(counts), tuple(places), shapes, None, 0)


def _vocabulary(source: ModelSource) -> set[tuple[int, str]]:
    """Each id with its text, but for added tokens. Empty for a model without such a file."""
    tokens = (source.settings("tokenizer.json").get("model") or {}).get("vocab") or source.settings("vocab.json")
    if isinstance(tokens, dict):
        return {(token, text) for text, token in tokens.items()}
    return {(token, text) for token, (text, _) in enumerate(tokens)}
