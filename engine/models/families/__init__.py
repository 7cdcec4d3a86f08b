"""The supported families, by the `model_type` of their configs."""

from collections.abc import Callable
from typing import Any

from kvferry.engine.models.families import gemma, gpt2, llama, opt, qwen
from kvferry.engine.models.spec import ModelSpec

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gpt2": gpt2.gpt2,
    "llama": llama.llama,
    "ministral": llama.ministral,
    "mistral": llama.mistral,
    "opt": opt.opt,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
}
