"""Llama and Mistral, and the config keys that most families share with them."""

from dataclasses import replace
from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.spec import ModelSpec
from kvferry.kernels.operands import Activation

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise ConfigError(f"The activation '{name}' is not supported. Use a model with: {', '.join(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def llama_like(config: Any) -> ModelSpec:
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    context, rope = config.max_position_embeddings, config.rope_parameters
    rotaries = tuple(Rotary.from_config(rope.get(kind, rope), context) for kind in kinds)
    stretched = [int(rotary.original_context * rotary.factor) for rotary in rotaries if rotary.kind == "yarn"]
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        context=max([context, *stretched]),
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        rotaries=rotaries,
        activation=activation(getattr(config, "hidden_activation", None) or config.hidden_act),
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        qkv_bias=getattr(config, "attention_bias", False),
        output_bias=getattr(config, "attention_bias", False),
        mlp_bias=getattr(config, "mlp_bias", False),
    )


def llama(config: Any) -> ModelSpec:
    spec = llama_like(config)
    rotary = spec.rotaries[0]
    # With linear scaling, Llama's config gives the context before it was stretched.
    context = int(spec.context * rotary.factor) if rotary and rotary.kind == "linear" else spec.context
    return replace(spec, context=context, windows=(None,) * spec.layers)
