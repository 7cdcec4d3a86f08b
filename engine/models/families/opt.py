"""OPT. The 350M model norms after each residual, and has narrower embeddings than its layers."""

from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.families.llama import activation
from kvferry.engine.models.layers.attention import AttentionSpec
from kvferry.engine.models.layers.mlp import MlpSpec
from kvferry.engine.models.spec import LayerSpec, ModelSpec, Names


def opt(config: Any) -> ModelSpec:
    if not config.layer_norm_elementwise_affine:
        raise ConfigError("OPT without layer_norm_elementwise_affine is not supported. Use a checkpoint with it.")
    projected = config.word_embed_proj_dim != config.hidden_size
    final_norm = config.do_layer_norm_before and not getattr(config, "_remove_final_layer_norm", False)
    names = Names(
        embedding="model.decoder.embed_tokens",
        positions="model.decoder.embed_positions",
        project_in="model.decoder.project_in" if projected else None,
        project_out="model.decoder.project_out" if projected else None,
        final_norm="model.decoder.final_layer_norm" if final_norm else None,
        layer="model.decoder.layers.{}.",
    )
    attention = AttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        qkv_bias=config.enable_bias,
        output_bias=config.enable_bias,
        norm="self_attn_layer_norm",
        o_proj="self_attn.out_proj",
    )
    mlp = MlpSpec(
        size=config.ffn_dim,
        activation=activation(config.activation_function),
        bias=config.enable_bias,
        norm="final_layer_norm",
        gate_proj=None,
        up_proj="fc1",
        down_proj="fc2",
    )
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        context=config.max_position_embeddings,
        layers=(LayerSpec(attention, mlp),) * config.num_hidden_layers,
        norm_eps=1e-5,
        tied_head=config.tie_word_embeddings,
        names=names,
        embedding_size=config.word_embed_proj_dim,
        position_offset=2,
        layer_norm=True,
        norm_first=config.do_layer_norm_before,
    )
