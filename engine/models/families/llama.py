"""Llama and Mistral, and the config keys that most families share with them."""

import logging
from dataclasses import replace
from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.layers.attention import AttentionSpec
from kvferry.engine.models.layers.mlp import MlpSpec
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.spec import LayerSpec, ModelSpec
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


def attention(config: Any, **changes: Any) -> AttentionSpec:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return AttentionSpec(
        heads=config.num_attention_heads, kv_heads=config.num_key_value_heads, head_dim=head_dim, **changes
    )


def biased_attention(config: Any, **changes: Any) -> AttentionSpec:
    return attention(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias, **changes)


def mlp(config: Any) -> MlpSpec:
    return MlpSpec(size=config.intermediate_size, activation=activation(config.hidden_act))


def llama_like(config: Any, mixer: AttentionSpec, feed_forward: MlpSpec, windowed: bool = True) -> ModelSpec:
    """These parts in every layer, with its rotary positions and, if `windowed`, the window of its `layer_types`.

    Each family reads only the keys that transformers reads for it.
    """
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    context, rope = config.max_position_embeddings, config.rope_parameters
    rotaries = [Rotary.from_config(rope.get(kind, rope), context, mixer.head_dim) for kind in kinds]
    windows = [config.sliding_window if windowed and kind == "sliding_attention" else mixer.window for kind in kinds]
    stretched = [int(rotary.original_context * rotary.factor) for rotary in rotaries if rotary.kind == "yarn"]
    context = max([context, *stretched])
    if short := [rotary.original_context for rotary in rotaries if rotary.kind == "longrope"]:
        # Past this, every earlier key would turn by other angles, so no cached one would be right.
        context = min(context, *short)
        logger.warning("The rope_type 'longrope' runs only within its original context of %d tokens.", context)
    mixers = (replace(mixer, window=window, rotary=rotary) for window, rotary in zip(windows, rotaries, strict=True))
    layers = tuple(LayerSpec(each, feed_forward) for each in mixers)
    return ModelSpec(
        config.vocab_size, config.hidden_size, context, layers, config.rms_norm_eps, config.tie_word_embeddings
    )


def llama(config: Any) -> ModelSpec:
    spec = llama_like(config, biased_attention(config), replace(mlp(config), bias=config.mlp_bias), windowed=False)
    rotary = spec.attention[0].rotary
    # With linear scaling, Llama's config gives the context before it was stretched.
    return replace(spec, context=int(spec.context * rotary.factor)) if rotary and rotary.kind == "linear" else spec


def mistral(config: Any) -> ModelSpec:
    return llama_like(config, attention(config, window=config.sliding_window), mlp(config), windowed=False)


def ministral(config: Any) -> ModelSpec:
    """transformers also reads a Mistral config that has `layer_types` as this."""
    return llama_like(config, attention(config), mlp(config))
