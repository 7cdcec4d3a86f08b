"""What the ingress and the tokenizer know of the model that they serve."""

from dataclasses import dataclass
from typing import get_args

from kvferry.cluster.config import AppSettings
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.loading.embedding import EmbeddingConfig
from kvferry.engine.loading.source import ModelSource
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

    @property
    def name(self) -> str:
        return self.settings.names[0]

    def check_name(self, asked: str | None) -> None:
        if asked and asked not in (*self.settings.names, self.settings.model):
            message = f"There is no model '{asked[:200]}' here. Use '{self.name}'."
            raise InvalidRequest(message, "model", "model_not_found")
