"""Qwen2 biases the queries, keys and values. Qwen3 norms each head. Qwen3-Next and Qwen3.5 add gated delta nets."""

from dataclasses import replace
from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.families.llama import activation, attention, biased_attention, llama_like, mlp
from kvferry.engine.models.layers.delta_net import DeltaNetSpec
from kvferry.engine.models.layers.experts import ExpertsSpec, one_by_one, stacked
from kvferry.engine.models.layers.mlp import MlpSpec
from kvferry.engine.models.layers.part import PartSpec
from kvferry.engine.models.spec import ModelSpec

HEAD_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
LAYOUTS = (
    one_by_one("mlp.gate", "mlp.experts"),
    stacked("mlp.gate", "mlp.experts"),
    stacked("mlp.gate", "mlp.experts", transposed=True),  # Qwen3-VL, as it was published
)


def qwen2(config: Any) -> ModelSpec:
    return llama_like(config, attention(config, qkv_bias=True), mlp(config))


def qwen3(config: Any) -> ModelSpec:
    return llama_like(config, biased_attention(config, **HEAD_NORMS), mlp(config))


def qwen3_vl(config: Any) -> ModelSpec:
    """Its three kinds of position are equal for text."""
    return llama_like(config, biased_attention(config, **HEAD_NORMS), mlp(config), windowed=False)


def qwen3_moe(config: Any) -> ModelSpec:
    mixer = biased_attention(config, window=config.sliding_window, **HEAD_NORMS)
    spec = llama_like(config, mixer, mlp(config), windowed=False)
    return _with_experts(spec, config, _experts(config, config.norm_topk_prob))


def qwen3_vl_moe(config: Any) -> ModelSpec:
    return _with_experts(qwen3_vl(config), config, _experts(config))


def qwen3_next(config: Any) -> ModelSpec:
    experts = _experts(config, config.norm_topk_prob, _shared_expert(config))
    return _with_experts(_hybrid(config, mlp(config), by_key_head=True), config, experts)


def qwen3_5(config: Any) -> ModelSpec:
    return _hybrid(config, mlp(config))


def qwen3_5_moe(config: Any) -> ModelSpec:
    return _hybrid(config, _experts(config, shared=_shared_expert(config)))


def _experts(config: Any, renormalize: bool = True, shared: MlpSpec | None = None) -> ExpertsSpec:
    return ExpertsSpec(
        experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        activation=activation(config.hidden_act),
        layouts=LAYOUTS,
        renormalize=renormalize,
        shared=shared,
    )


def _shared_expert(config: Any) -> MlpSpec:
    return MlpSpec(
        size=config.shared_expert_intermediate_size,
        activation=activation(config.hidden_act),
        gate_proj="mlp.shared_expert.gate_proj",
        up_proj="mlp.shared_expert.up_proj",
        down_proj="mlp.shared_expert.down_proj",
    )


def _with_experts(spec: ModelSpec, config: Any, experts: ExpertsSpec) -> ModelSpec:
    """In the layers that the config doesn't leave their MLP."""
    layers = list(spec.layers)
    for number, layer in enumerate(layers):
        if experts.experts and number not in config.mlp_only_layers and (number + 1) % config.decoder_sparse_step == 0:
            layers[number] = layer._replace(feed_forward=experts)
    return replace(spec, layers=tuple(layers))


def _hybrid(config: Any, feed_forward: PartSpec, by_key_head: bool = False) -> ModelSpec:
    if activation(config.hidden_act) != "silu":
        raise ConfigError(
            f"hidden_act is '{config.hidden_act}', but kvferry's delta nets have only silu. Use another model."
        )
    if "full_attention" not in config.layer_types:
        raise ConfigError("layer_types has no full_attention, and kvferry needs one such layer. Use another model.")
    delta_net = DeltaNetSpec(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_kernel=config.linear_conv_kernel_dim,
        by_key_head=by_key_head,
    )
    mixer = biased_attention(config, output_gate=True, **HEAD_NORMS)
    spec = llama_like(config, mixer, feed_forward, windowed=False, partial=True)
    layers = (
        layer._replace(mixer=delta_net) if kind == "linear_attention" else layer
        for layer, kind in zip(spec.layers, config.layer_types, strict=True)
    )
    return replace(spec, layers=tuple(layers), norm_offset=1.0)
