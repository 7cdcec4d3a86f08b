"""GPT-2."""

from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.families.llama import activation
from kvferry.engine.models.layers.attention import AttentionSpec
from kvferry.engine.models.layers.mlp import MlpSpec
from kvferry.engine.models.spec import LayerSpec, ModelSpec, Names

NAMES = Names(
    embedding="transformer.wte",
    positions="transformer.wpe",
    final_norm="transformer.ln_f",
    layer="transformer.h.{}.",
    transposed=True,
)


def gpt2(config: Any) -> ModelSpec:
    if config.scale_attn_by_inverse_layer_idx:
        raise ConfigError("GPT-2 with scale_attn_by_inverse_layer_idx is not supported. Use a checkpoint without it.")
    attention = AttentionSpec(
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        scale=None if config.scale_attn_weights else 1.0,
        qkv_bias=True,
        output_bias=True,
        norm="ln_1",
        q_proj="attn.c_attn",
        k_proj="attn.c_attn",
        v_proj="attn.c_attn",
        o_proj="attn.c_proj",
    )
    mlp = MlpSpec(
        size=config.n_inner or 4 * config.n_embd,
        activation=activation(config.activation_function),
        bias=True,
        norm="ln_2",
        gate_proj=None,
        up_proj="mlp.c_fc",
        down_proj="mlp.c_proj",
    )
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        context=config.n_positions,
        layers=(LayerSpec(attention, mlp),) * config.n_layer,
        norm_eps=config.layer_norm_epsilon,
        tied_head=config.tie_word_embeddings,
        names=NAMES,
        layer_norm=True,
    )
