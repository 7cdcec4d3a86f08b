"""Qwen1.5 and Qwen2, which bias the queries, keys and values, and Qwen3, which norms each head."""

from dataclasses import replace
from typing import Any

from kvferry.engine.models.families.llama import llama_like, windows_by_layer, with_attention_bias
from kvferry.engine.models.spec import ModelSpec, Names


def qwen2(config: Any) -> ModelSpec:
    return replace(llama_like(config), windows=windows_by_layer(config), qkv_bias=True)


def qwen3(config: Any) -> ModelSpec:
    names = Names(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
    return replace(with_attention_bias(llama_like(config), config), windows=windows_by_layer(config), names=names)
