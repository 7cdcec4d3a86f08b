"""gpt-oss: attention sinks, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import Any

from kvferry.engine.models.families.llama import biased_attention, llama_like
from kvferry.engine.models.layers.experts import ExpertsSpec, one_by_one, stacked
from kvferry.engine.models.spec import ModelSpec
from kvferry.kernels.operands import Clamp


def gpt_oss(config: Any) -> ModelSpec:
    experts = ExpertsSpec(
        experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        size=config.intermediate_size,
        activation=Clamp(float(config.swiglu_limit), float(config.swiglu_alpha)),
        layouts=(
            stacked("mlp.router", "mlp.experts", transposed=True, interleaved=True),
            one_by_one("mlp.router", "mlp.experts"),
        ),
        bias=True,
    )
    spec = llama_like(config, biased_attention(config, sinks="self_attn.sinks"), experts)
    return replace(spec, overflows_float16=True)
