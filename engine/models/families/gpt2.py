"""GPT-2."""

from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.families.llama import activation
from kvferry.engine.models.spec import ModelSpec, Names

NAMES = Names(
    embedding="transformer.wte",
    positions="transformer.wpe",
    final_norm="transformer.ln_f",
    layer="transformer.h.{}.",
    attention_norm="ln_1",
    query="attn.c_attn",
    key="attn.c_attn",
    value="attn.c_attn",
    output="attn.c_proj",
    mlp_norm="ln_2",
    gate=None,
    up="mlp.c_fc",
    down="mlp.c_proj",
    transposed=True,
)


def gpt2(config: Any) -> ModelSpec:
    if config.scale_attn_by_inverse_layer_idx:
        raise ConfigError("GPT-2 with scale_attn_by_inverse_layer_idx is not supported. Use a checkpoint without it.")
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        context=config.n_positions,
        windows=(None,) * config.n_layer,
        rotaries=(None,) * config.n_layer,
        activation=activation(config.activation_function),
        norm_eps=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        names=NAMES,
        attention_scale=None if config.scale_attn_weights else 1.0,
        layer_norm=True,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
    )
