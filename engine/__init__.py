"""The engine: `LLM` runs a model in this process, without Ray."""

from typing import TYPE_CHECKING, Any

from kvferry.engine.adapter import LoRARequest
from kvferry.engine.errors import ConfigError, InvalidRequest
from kvferry.engine.outputs import CompletionOutput, Logprob, RequestOutput
from kvferry.engine.params import SamplingParams, StructuredOutputsParams
from kvferry.engine.settings import EngineSettings

if TYPE_CHECKING:
    from kvferry.engine.llm import LLM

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


def __getattr__(name: str) -> Any:
    # On demand, so that the ingress and the cache manager start without torch.
    if name == "LLM":
        from kvferry.engine.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
