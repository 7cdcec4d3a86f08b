"""Gemma-2 and the text-only Gemma-3, which norm both sides of attention and of the MLP."""

from dataclasses import replace
from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.families.llama import activation, biased_attention, llama_like
from kvferry.engine.models.families.qwen import HEAD_NORMS
from kvferry.engine.models.layers.mlp import MlpSpec
from kvferry.engine.models.spec import ModelSpec


def gemma2(config: Any) -> ModelSpec:
    return _gemma(config, soft_cap=config.attn_logit_softcapping)


def gemma3(config: Any) -> ModelSpec:
    return _gemma(config, **HEAD_NORMS)  # they take the soft cap's place


def _gemma(config: Any, **attention: Any) -> ModelSpec:
    if getattr(config, "use_bidirectional_attention", False):
        raise ConfigError(
            "This Gemma has use_bidirectional_attention, and kvferry runs causal models. Use one of those."
        )
    scale = config.query_pre_attn_scalar**-0.5
    mixer = biased_attention(config, scale=scale, post_norm="post_attention_layernorm", **attention)
    feed_forward = MlpSpec(
        size=config.intermediate_size,
        activation=activation(config.hidden_activation),
        norm="pre_feedforward_layernorm",
        post_norm="post_feedforward_layernorm",
    )
    return replace(
        llama_like(config, mixer, feed_forward),
        logit_cap=config.final_logit_softcapping,
        embedding_scale=config.hidden_size**0.5,
        norm_offset=1.0,
        overflows_float16=True,
    )
