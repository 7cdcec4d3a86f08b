"""Granite, dense or with experts: Llama with a multiplier in four places."""

from dataclasses import replace
from typing import Any

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.families.llama import activation, biased_attention, llama_like, mlp
from kvferry.engine.models.layers.experts import ExpertLayout, ExpertsSpec, one_by_one, stacked
from kvferry.engine.models.layers.part import PartSpec
from kvferry.engine.models.spec import ModelSpec

GATE_AND_UP = "block_sparse_moe.input_linear.weight"
LAYOUTS = (
    ExpertLayout("block_sparse_moe.router.layer", GATE_AND_UP, GATE_AND_UP, "block_sparse_moe.output_linear.weight"),
    stacked("block_sparse_moe.router", "block_sparse_moe.experts"),
    one_by_one("block_sparse_moe.router", "block_sparse_moe.experts"),
    one_by_one("block_sparse_moe.router.layer", "block_sparse_moe.experts"),
)


def granite(config: Any) -> ModelSpec:
    return _granite(config, replace(mlp(config), bias=config.mlp_bias))


def granitemoe(config: Any) -> ModelSpec:
    experts = ExpertsSpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        size=config.intermediate_size,
        activation=activation(config.hidden_act),
        layouts=LAYOUTS,
    )
    return _granite(config, experts)


def _granite(config: Any, feed_forward: PartSpec) -> ModelSpec:
    for key in ("attention_multiplier", "logits_scaling"):
        if not getattr(config, key) > 0:
            raise ConfigError(f"{key} is {getattr(config, key)}, and must be positive. Correct config.json.")
    mixer = biased_attention(config, scale=float(config.attention_multiplier))
    return replace(
        llama_like(config, mixer, feed_forward, windowed=False),
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=float(config.residual_multiplier),
        logit_scale=1 / config.logits_scaling,
    )
