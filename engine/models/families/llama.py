"""Llama and Mistral, and the config keys that most families share with them."""

import logging
from dataclasses import replace
from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.spec import ModelSpec
from kvferry.kernels.operands import Activation

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python": "gelu",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}

logger = logging.getLogger(__name__)


def activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise ConfigError(f"The activation '{name}' is not supported. Use a model with: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def llama_like(config: Any, activation_key: str = "hidden_act") -> ModelSpec:
    """Without biases or windows. Each family reads only the keys that transformers reads for it."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    context, rope = config.max_position_embeddings, config.rope_parameters
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotaries = tuple(Rotary.from_config(rope.get(kind, rope), context, head_dim) for kind in kinds)
    stretched = [int(rotary.original_context * rotary.factor) for rotary in rotaries if rotary.kind == "yarn"]
    context = max([context, *stretched])
    if short := [rotary.original_context for rotary in rotaries if rotary.kind == "longrope"]:
        # Past this, every earlier key would turn by other angles, so no cached one would be right.
        context = min(context, *short)
        logger.warning("The rope_type 'longrope' runs only within its original context of %d tokens.", context)
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        context=context,
        windows=(None,) * config.num_hidden_layers,
        rotaries=rotaries,
        activation=activation(getattr(config, activation_key)),
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
    )


def windows_by_layer(config: Any) -> tuple[int | None, ...]:
    return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)


def with_attention_bias(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(spec, qkv_bias=config.attention_bias, output_bias=config.attention_bias)


def llama(config: Any) -> ModelSpec:
    spec = with_attention_bias(llama_like(config), config)
    rotary = spec.rotaries[0]
    # With linear scaling, Llama's config gives the context before it was stretched.
    context = int(spec.context * rotary.factor) if rotary and rotary.kind == "linear" else spec.context
    return replace(spec, context=context, mlp_bias=config.mlp_bias)


def mistral(config: Any) -> ModelSpec:
    return replace(llama_like(config), windows=(config.sliding_window,) * config.num_hidden_layers)


def ministral(config: Any) -> ModelSpec:
    """transformers also reads a Mistral config that has `layer_types` as this."""
    return replace(llama_like(config), windows=windows_by_layer(config))
