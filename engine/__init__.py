"""The engine: `LLM` runs a model in this process, without Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from kvferry.engine.errors import ConfigError, InvalidRequest

if TYPE_CHECKING:
    from kvferry.engine.adapter import LoRARequest
    from kvferry.engine.llm import LLM
    from kvferry.engine.outputs import CompletionOutput, Logprob, RequestOutput
    from kvferry.engine.params import SamplingParams, StructuredOutputsParams
    from kvferry.engine.settings import EngineSettings

__all__ = [
    "LLM",
    "CompletionOutput",
    "ConfigError",
    "EngineSettings",
    "InvalidRequest",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]
_MODULES = {
    "LLM": "llm",
    "CompletionOutput": "outputs",
    "EngineSettings": "settings",
    "LoRARequest": "adapter",
    "Logprob": "outputs",
    "RequestOutput": "outputs",
    "SamplingParams": "params",
    "StructuredOutputsParams": "params",
}


def __getattr__(name: str) -> Any:
    # On demand, so that the ingress starts without torch, and the cache manager restarts without pydantic too.
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
