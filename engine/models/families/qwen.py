"""Qwen1.5 and Qwen2, which bias the queries, keys and values, and Qwen3, which norms each head."""

from typing import Any

from kvferry.engine.models.families.llama import attention, biased_attention, llama_like, mlp
from kvferry.engine.models.spec import ModelSpec

HEAD_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}


def qwen2(config: Any) -> ModelSpec:
    return llama_like(config, attention(config, qkv_bias=True), mlp(config))


def qwen3(config: Any) -> ModelSpec:
    return llama_like(config, biased_attention(config, **HEAD_NORMS), mlp(config))
