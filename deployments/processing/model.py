"""What the ingress and the tokenizer know of the model that they serve."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import get_args

from kvferry.cluster.config import AppSettings
from kvferry.engine.adapter import Adapter
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.loading.embedding import EmbeddingConfig
from kvferry.engine.loading.source import ModelSource
from kvferry.engine.lora.peft import BaseModules
from kvferry.engine.request import Limits
from kvferry.engine.text.tools import FormatName, ReasoningName

UNKNOWN_FORMAT = (
    "This model's chat template has a tool-call format that kvferry doesn't know, so it can't take tools. If the model "
    f"writes one of these, set tool_call_format to it: {', '.join(get_args(FormatName))}."
)


@dataclass(frozen=True)
class ServedModel:
    settings: AppSettings
    source: ModelSource  # of the tokenizer
    limits: Limits
    embedding_size: int
    embedding: EmbeddingConfig
    tool_format: FormatName | None  # None if its template has one that we don't know
    reasoning_format: ReasoningName | None
    markers: dict[int, str]  # the special tokens that those formats have
    base_modules: BaseModules | None = None  # with LoRA enabled
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # those of the config, by name

    @property
    def name(self) -> str:
        return self.settings.names[0]

    def is_base(self, asked: str | None) -> bool:
        return not asked or asked in (*self.settings.names, self.settings.model)

    def not_found(self, asked: str | None) -> InvalidRequest:
        adapters = ", or an adapter that /v1/models lists" if self.base_modules else ""
        message = f"There is no model '{str(asked)[:200]}' here. Use '{self.name}'{adapters}."
        return InvalidRequest(message, "model", "model_not_found")
