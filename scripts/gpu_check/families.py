"""The tiny models that are checked beside transformers, by their `model_type`."""

from typing import Any

VOCABULARY, WINDOW = 512, 40
DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "initializer_range": 0.05,  # large enough that a wrong key shows in the logits
}
# Each row takes every expert, since 16-bit rounding could choose others than float32 does. The conformance checks
# cover the choosing, with scores that are exact.
EXPERTS = 4
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": DENSE,
    "gemma2": DENSE | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 100},
    "gpt_oss": DENSE
    | {"head_dim": 64, "sliding_window": WINDOW, "num_local_experts": EXPERTS, "num_experts_per_tok": EXPERTS},
    "qwen3_5_moe_text": {key: value for key, value in DENSE.items() if key != "intermediate_size"}
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 256,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "num_experts": EXPERTS,
        "num_experts_per_tok": EXPERTS,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
}
