"""Gemma-2 and the text-only Gemma-3, which norm both sides of attention and of the MLP."""

from dataclasses import replace
from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.families.llama import llama_like, windows_by_layer, with_attention_bias
from kvferry.engine.models.spec import ModelSpec, Names

NAMES = Names(
    output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    down_norm="post_feedforward_layernorm",
)


def gemma2(config: Any) -> ModelSpec:
    if getattr(config, "use_bidirectional_attention", False):
        raise ConfigError(
            "This Gemma has use_bidirectional_attention, and kvferry runs causal models. Use one of those."
        )
    return replace(
        with_attention_bias(llama_like(config, "hidden_activation"), config),
        windows=windows_by_layer(config),
        names=NAMES,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        attention_cap=config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
        embedding_scale=config.hidden_size**0.5,
        norm_offset=1.0,
        overflows_float16=True,
    )


def gemma3(config: Any) -> ModelSpec:
    names = replace(NAMES, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
    return replace(gemma2(config), names=names, attention_cap=None)  # head norms take the cap's place
