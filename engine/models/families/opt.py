"""OPT. The 350M model norms after each residual, and has narrower embeddings than its layers."""

from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.families.llama import activation
from kvferry.engine.models.spec import ModelSpec, Names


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
        attention_norm="self_attn_layer_norm",
        output="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        gate=None,
        up="fc1",
        down="fc2",
    )
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.ffn_dim,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        context=config.max_position_embeddings,
        windows=(None,) * config.num_hidden_layers,
        rotaries=(None,) * config.num_hidden_layers,
        activation=activation(config.activation_function),
        norm_eps=1e-5,
        tied_head=config.tie_word_embeddings,
        names=names,
        embedding_size=config.word_embed_proj_dim,
        position_offset=2,
        layer_norm=True,
        norm_first=config.do_layer_norm_before,
        qkv_bias=config.enable_bias,
        output_bias=config.enable_bias,
        mlp_bias=config.enable_bias,
    )
