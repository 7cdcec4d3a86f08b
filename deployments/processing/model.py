"""What the ingress and the tokenizer know of the model that they serve."""

from dataclasses import dataclass

from kvferry.cluster.config import AppSettings
from kvferry.engine.errors import InvalidRequest
from kvferry.engine.loading.embedding import EmbeddingConfig
from kvferry.engine.loading.source import ModelSource
from kvferry.engine.request import Limits
from kvferry.engine.text.tools import FormatName


@dataclass(frozen=True)
class ServedModel:
    settings: AppSettings
    source: ModelSource  # of the tokenizer
    limits: Limits
    embedding_size: int
    embedding: EmbeddingConfig
    tool_format: FormatName
    call_markers: dict[int, str]  # the special tokens that this format has

    @property
    def name(self) -> str:
        return self.settings.names[0]

    def check_name(self, asked: str | None) -> None:
        if asked and asked not in (*self.settings.names, self.settings.model):
            message = f"There is no model '{asked[:200]}' here. Use '{self.name}'."
            raise InvalidRequest(message, "model", "model_not_found")
