"""Qwen1.5 and Qwen2, which bias the queries, keys and values, and Qwen3, which norms each head."""

from dataclasses import replace
from typing import Any

from kvferry.engine.models.families.llama import llama_like
from kvferry.engine.models.spec import ModelSpec, Names


def qwen2(config: Any) -> ModelSpec:
    return replace(llama_like(config), qkv_bias=True, output_bias=False)


def qwen3(config: Any) -> ModelSpec:
    return replace(llama_like(config), names=Names(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm"))
