"""The shapes of the models that are measured. Their weights are dummies."""

from typing import Any

import transformers

GEMMA_27B = {
    "vocab_size": 256_000,
    "hidden_size": 4608,
    "intermediate_size": 36_864,
    "num_hidden_layers": 46,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "query_pre_attn_scalar": 144,
    "sliding_window": 4096,
}
LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
}
CONTEXT = 8192
SHAPES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "llama8b": ("llama", "LlamaForCausalLM", LLAMA_8B),
    "gemma27b": ("gemma2", "Gemma2ForCausalLM", GEMMA_27B),
}


def save_config(shape: str, folder: str, tiny: bool = False) -> str:
    model_type, architecture, sizes = SHAPES[shape]
    settings = {"architectures": [architecture], "max_position_embeddings": CONTEXT, "dtype": "bfloat16"}
    transformers.AutoConfig.for_model(model_type, **settings | sizes | (TINY if tiny else {})).save_pretrained(folder)
    return folder
