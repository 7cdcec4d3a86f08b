"""The supported families, by the `model_type` of their configs."""

from collections.abc import Callable
from typing import Any

from kvferry.engine.models.families import gemma, gemma4, gpt2, gpt_oss, granite, llama, opt, qwen
from kvferry.engine.models.spec import ModelSpec

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma4.gemma4,
    "gpt2": gpt2.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granitemoe,
    "llama": llama.llama,
    "ministral": llama.ministral,
    "ministral3": llama.ministral3,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "opt": opt.opt,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen.qwen3_5_moe,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen.qwen3_next,
    "qwen3_vl_moe_text": qwen.qwen3_vl_moe,
    "qwen3_vl_text": qwen.qwen3_vl,
    "smollm3": llama.smollm3,
}
# Models with a vision or audio tower. Only the text model runs, which their `text_config` describes.
WRAPPERS = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
HYBRIDS = ("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")
