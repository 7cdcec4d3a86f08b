"""Reads config.json as transformers does, and refuses what it asks for that no family here does."""

import dataclasses
import json
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.overrides import overridden
from kvferry.engine.loading.source import NO_CONFIG, ModelSource, read_json
from kvferry.engine.models.families import FAMILIES, HYBRIDS, WRAPPERS
from kvferry.engine.models.spec import ModelSpec

LAYER_TYPES = ("full_attention", "sliding_attention")
HYBRID_LAYER_TYPES = ("full_attention", "linear_attention")
GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")  # how the names of such architectures end
# Keys that change the result in any family, with what follows if one is set.
UNSUPPORTED = {
    "quantization": "so it is quantized as by MLX, which kvferry can't read. Use its 16-bit original",
    "per_layer_config": "and kvferry's layers share one config. Use another model",
    "attention_chunk_size": "and kvferry has no chunked attention. Use another model",
    "kv_sharing_modes": "and each of kvferry's layers has its own KV. Use another model",
    "configuration_files": "which names other config files. Save the model again with transformers",
}
# Keys outside the config classes that are read elsewhere, or that say nothing of the computation.
HARMLESS = {
    *("pretraining_tp", "max_window_layers", "quantization_config", "compression_config"),
    *("model_type", "auto_map", "head_dim", "is_causal", "sliding_window_pattern", "transformers_weights"),
    *("original_max_position_embeddings", "gradient_checkpointing", "task_specific_params", "cache_implementation"),
    *("n_ctx", "prefix", "activation_dropout", "is_llama_config", "transformers.js_config", "unsloth_version"),
    *("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype"),
    *("full_attention_interval", "ignore_keys_at_rope_validation", "initial_context_length", "tie_word_embeddings"),
}
# Some configs repeat some keys under a name that nothing reads.
REPEATS = {
    "hidden_act": "hidden_activation",
    "sliding_window_size": "sliding_window",
    "experts_per_token": "num_experts_per_tok",
}

logger = logging.getLogger(__name__)


def read_config(source: ModelSource, overrides: Mapping[str, Any] | None = None) -> Any:
    from transformers import AutoConfig  # ranks get a resolved config, and need not import it

    model, folder, names = source.model, source.folder(), source.names()
    if "config.json" not in names:
        raise ConfigError(NO_CONFIG.format(model))
    if "adapter_config.json" in names and names & {"adapter_model.safetensors", "adapter_model.bin"}:
        raise ConfigError(
            f"'{model}' holds a LoRA adapter beside its weights, which may include it already. Merge it, or "
            "move it to a folder of its own for lora_modules. If it is merged, remove adapter_config.json."
        )
    raw = overridden(read_json(folder / "config.json"), overrides or {})
    _check_keys(model, raw)
    try:
        with tempfile.TemporaryDirectory() as copy:  # as keywords, overrides would miss the reading of older keys
            Path(copy, "config.json").write_text(json.dumps(raw))
            config = AutoConfig.from_pretrained(copy if overrides else folder, trust_remote_code=False)
        text = config.text_config if config.model_type in WRAPPERS else config
        if getattr(text, "rope_parameters", None):
            # transformers does this again as it builds a model, and only then do some top-level keys take effect.
            text.standardize_rope_params()
    except Exception as error:  # its validators raise errors of many types
        cause = f" ({error.__context__})" if isinstance(error, OSError) and error.__context__ else ""
        raise ConfigError(f"The config.json of '{model}' is invalid: {error}{cause}") from None
    _check_architecture(model, config)
    if config.model_type in WRAPPERS:
        config = _text_model(model, config, raw)
    kinds = HYBRID_LAYER_TYPES if config.model_type in HYBRIDS else LAYER_TYPES
    if unknown := set(getattr(config, "layer_types", None) or ()) - set(kinds):
        raise ConfigError(f"'{model}' has '{min(unknown)}' in layer_types. Use a model with: {', '.join(kinds)}.")
    if unread := _unread_keys(config):
        logger.warning(
            "These keys in the config.json of '%s' have no effect, here or in transformers: %s.", model, unread
        )
    return config


def describe(config: Any, model: str) -> ModelSpec:
    try:
        return FAMILIES[config.model_type](config)
    except KeyError as error:
        raise ConfigError(f"The config.json of '{model}' lacks {error}. Add it.") from None


def is_bare(config: Any) -> bool:
    """Whether it was saved without a head, as `LlamaModel` is."""
    return bool(config.architectures == [f"{_class_stem(config)}Model"])


def _text_model(model: str, wrapper: Any, raw: dict[str, Any]) -> Any:
    """The wrapper's `text_config`, with what only the wrapper says of it."""
    text, raw_text = wrapper.text_config, raw.get("text_config") or {}
    if text.model_type not in FAMILIES:
        raise _other_architecture(model, wrapper.architectures, text.model_type)
    _check_keys(model, raw_text | {"model_type": text.model_type})
    text.architectures = [f"{type(text).__name__.removesuffix('Config')}Model"] if is_bare(wrapper) else None
    text.dtype = wrapper.dtype or text.dtype
    text.eos_token_id = raw.get("eos_token_id", getattr(text, "eos_token_id", None))
    usual = getattr(text, "tie_word_embeddings", wrapper.tie_word_embeddings)
    text.tie_word_embeddings = raw.get("tie_word_embeddings", usual)
    return text


def _class_stem(config: Any) -> str:
    name: str = type(config).__name__.removesuffix("Config")
    return "Mistral" if config.architectures == ["MistralModel"] else name  # it may have been read as Ministral


def _check_keys(model: str, raw: dict[str, Any]) -> None:
    if raw.get("model_type") not in (*FAMILIES, *WRAPPERS):
        raise _other_architecture(model, raw.get("architectures"), raw.get("model_type"))
    for key, consequence in UNSUPPORTED.items():
        if raw.get(key) and not (key == "per_layer_config" and _only_heads_differ(raw)):
            raise ConfigError(f"'{model}' has {key} in its config.json, {consequence}.")
    if raw.get("is_causal") is False:
        raise ConfigError(f"'{model}' has is_causal: false, and kvferry runs causal models. Use one of those.")


def _only_heads_differ(raw: dict[str, Any]) -> bool:
    """As in Gemma 4's `per_layer_config`."""
    layers = raw["per_layer_config"]
    if raw["model_type"] != "gemma4_text" or not isinstance(layers, dict):
        return False
    return all(isinstance(own, dict) and own.keys() <= {"head_dim", "num_key_value_heads"} for own in layers.values())


def _check_architecture(model: str, config: Any) -> None:
    architectures = config.architectures or []
    generates = not architectures or any(name.endswith(GENERATING) for name in architectures)
    if not (generates or is_bare(config)):
        raise _other_architecture(model, architectures, config.model_type)
    own_code = {key for key in getattr(config, "auto_map", None) or () if key.startswith("AutoModel")}
    usual = {f"{_class_stem(config).removesuffix('Text')}{end}".lower() for end in GENERATING}
    if own_code and not is_bare(config) and {name.lower() for name in architectures} - usual:
        raise ConfigError(
            f"'{model}' is a {', '.join(architectures)}, with its own code in auto_map, and kvferry runs no code of a "
            f"checkpoint. Use a plain {config.model_type} model."
        )
    if own_code:
        logger.warning("The code that auto_map names is never run. '%s' runs as a plain %s.", model, config.model_type)


def _unread_keys(config: Any) -> str:
    """transformers keeps a key that the family doesn't have as an attribute, which nothing reads."""
    known = {field.name for field in dataclasses.fields(config)} | HARMLESS
    known |= {key for key, read in REPEATS.items() if getattr(config, key, None) == getattr(config, read, None)}
    known |= {*config.attribute_map.values(), *(["attn_output_gate"] if config.model_type in HYBRIDS else [])}
    extra = {key for key, value in vars(config).items() if value and not key.startswith("_")} - known
    return ", ".join(sorted(key for key in extra if not key.endswith("_token_id")))


def _other_architecture(model: str, architectures: list[str] | None, model_type: str | None) -> ConfigError:
    return ConfigError(
        f"'{model}' has the architecture {', '.join(architectures or ['unnamed'])} (model_type {model_type!r}), "
        f"which kvferry can't run. Use a causal model of: {', '.join(sorted((*FAMILIES, *WRAPPERS)))}."
    )
