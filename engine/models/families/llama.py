"""Llama, Mistral and their near relatives, and the config keys that most families share with them."""

import logging
from dataclasses import replace
from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.layers.attention import AttentionSpec
from kvferry.engine.models.layers.experts import ExpertsSpec, one_by_one, stacked
from kvferry.engine.models.layers.mlp import MlpSpec
from kvferry.engine.models.layers.part import PartSpec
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


def llama_like(
    config: Any, mixer: AttentionSpec, feed_forward: PartSpec, windowed: bool = True, partial: bool = False
) -> ModelSpec:
    """These parts in every layer, with its rotary positions and, if `windowed`, the window of its `layer_types`.

    Each family reads only the keys that transformers reads for it.
    """
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    context, rope = config.max_position_embeddings, config.rope_parameters
    read_rotary = Rotary.partial if partial else Rotary.from_config
    rotaries = [read_rotary(rope.get(kind, rope), context, mixer.head_dim) for kind in kinds]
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


def ministral3(config: Any) -> ModelSpec:
    spec, rope = mistral(config), config.rope_parameters
    original = rope["original_max_position_embeddings"]
    if not rope.get("llama_4_scaling_beta") or original >= spec.context:
        return spec
    logger.warning("llama_4_scaling_beta isn't applied, so the model runs only within its first %d tokens.", original)
    return replace(spec, context=original)


def mixtral(config: Any) -> ModelSpec:
    layouts = (
        one_by_one("block_sparse_moe.gate", "block_sparse_moe.experts", "w1", "w3", "w2"),
        stacked("block_sparse_moe.gate", "block_sparse_moe.experts"),
        stacked("mlp.gate", "mlp.experts"),
        one_by_one("mlp.gate", "mlp.experts"),
        one_by_one("block_sparse_moe.gate", "block_sparse_moe.experts"),
    )
    experts = ExpertsSpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        size=config.intermediate_size,
        activation=activation(config.hidden_act),
        layouts=layouts,
    )
    return llama_like(config, attention(config, window=config.sliding_window), experts, windowed=False)


def phi3(config: Any) -> ModelSpec:
    fused = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "self_attn.qkv_proj")
    feed_forward = replace(mlp(config), gate_proj="mlp.gate_up_proj", up_proj="mlp.gate_up_proj")
    mixer = attention(config, window=config.sliding_window, **fused)
    return llama_like(config, mixer, feed_forward, windowed=False, partial=True)


def smollm3(config: Any) -> ModelSpec:
    """Despite its name, `no_rope_layers` has a 1 for each layer with rotary positions."""
    spec = llama_like(config, biased_attention(config), replace(mlp(config), bias=config.mlp_bias))
    if len(config.no_rope_layers) < len(spec.layers):
        raise ConfigError(f"no_rope_layers is shorter than the model's {len(spec.layers)} layers. Correct config.json.")
    layers = (
        LayerSpec(mixer if turns else replace(mixer, rotary=None), layer.feed_forward)
        for layer, mixer, turns in zip(spec.layers, spec.attention, config.no_rope_layers, strict=False)
    )
    return replace(spec, layers=tuple(layers))
