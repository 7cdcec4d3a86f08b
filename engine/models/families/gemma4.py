"""Gemma 4, dense or with experts. Its full-attention layers have other heads than its windowed ones."""

from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.families.llama import activation, biased_attention
from kvferry.engine.models.families.qwen import HEAD_NORMS
from kvferry.engine.models.layers.attention import AttentionSpec
from kvferry.engine.models.layers.experts import ExpertsSpec, one_by_one, stacked
from kvferry.engine.models.layers.gemma4 import Gemma4FeedForwardSpec, LayerEmbedding
from kvferry.engine.models.layers.mlp import MlpSpec
from kvferry.engine.models.rotary import Rotary
from kvferry.engine.models.spec import LayerSpec, ModelSpec


def gemma4(config: Any) -> ModelSpec:
    if config.use_bidirectional_attention not in (None, "vision"):  # which leaves text causal
        raise ConfigError(
            "This Gemma has use_bidirectional_attention, and kvferry runs causal models. Use one of those."
        )
    layers = (LayerSpec(_attention(config, n), _feed_forward(config, n)) for n in range(config.num_hidden_layers))
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        context=config.max_position_embeddings,
        layers=tuple(layers),
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        logit_cap=config.final_logit_softcapping,
        embedding_scale=config.hidden_size**0.5,
        overflows_float16=True,
    )


def _kv_of(config: Any, number: int) -> int | None:
    """Each of the last layers reads the KV of the last layer of its own kind that has any."""
    kinds, first_shared = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
    if number < first_shared:
        return None
    alike = [earlier for earlier in range(first_shared) if kinds[earlier] == kinds[number]]
    if not alike:
        raise ConfigError(
            f"num_kv_shared_layers leaves no {kinds[number]} layer with a KV of its own, as in a draft model. "
            "Use the main model."
        )
    return alike[-1]


def _attention(config: Any, number: int) -> AttentionSpec:
    own, kind = config.per_layer_config[number], config.layer_types[number]
    windowed = kind == "sliding_attention"
    return biased_attention(
        own,
        window=config.sliding_window if windowed else None,
        rotary=Rotary.from_config(config.rope_parameters[kind], config.max_position_embeddings, own.head_dim),
        scale=1.0,
        value_norm=True,
        kv_of=_kv_of(config, number),
        v_proj="self_attn.k_proj" if config.attention_k_eq_v and not windowed else "self_attn.v_proj",
        post_norm="post_attention_layernorm",
        **HEAD_NORMS,
    )


def _feed_forward(config: Any, number: int) -> Gemma4FeedForwardSpec:
    kind, experts, embedding = activation(config.hidden_activation), None, None
    doubled = config.use_double_wide_mlp and _kv_of(config, number) is not None
    if config.enable_moe_block:
        experts = ExpertsSpec(
            experts=config.num_experts or 0,
            top_k=config.top_k_experts or 0,
            size=config.moe_intermediate_size,
            activation=kind,
            layouts=(stacked("router.proj", "experts"), one_by_one("router.proj", "experts")),
            scales="router.per_expert_scale",
        )
    if config.hidden_size_per_layer_input:
        embedding = LayerEmbedding(
            layer=number,
            layers=config.num_hidden_layers,
            width=config.hidden_size_per_layer_input,
            vocab_size=config.vocab_size_per_layer_input,
            activation=kind,
        )
    mlp = MlpSpec(size=config.intermediate_size * (1 + doubled), activation=kind)
    return Gemma4FeedForwardSpec(mlp=mlp, experts=experts, embedding=embedding)
