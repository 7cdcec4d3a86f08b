"""The sampling fields that every HTTP protocol takes, and vLLM's additions to the Responses and Messages APIs."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field

from kvferry.deployments.processing.request import Conversation, InferenceRequest, sampling_params
from kvferry.deployments.protocols.bodies import Body, Json
from kvferry.engine.params import StructuredOutputsParams


class SamplingFields(BaseModel):
    """`SamplingParams` has the defaults and the bounds."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None


class ExtendedBody(Body, SamplingFields):
    priority: int = Field(default=0, ge=-(2**63), lt=2**63, description="Lower goes first.")
    cache_salt: str | None = Field(
        default=None, description="Requests share cached prefixes only with those of the same salt."
    )
    chat_template_kwargs: Json = Field(default_factory=dict)
    stream: bool = False

    def inference_request(
        self, conversation: Conversation, sampling: Mapping[str, Any], schema: Json | None, schema_field: str
    ) -> InferenceRequest:
        """`sampling` holds the protocol's own fields, by their names in `SamplingParams`. None means not given."""
        given = {name: getattr(self, name) for name in SamplingFields.model_fields} | dict(sampling)
        if schema is not None:
            given["structured_outputs"] = StructuredOutputsParams(json=schema)
        params = sampling_params({name: value for name, value in given.items() if value is not None}, chat=True)
        return InferenceRequest(
            [conversation],
            params,
            self.model,
            cache_salt=self.cache_salt,
            priority=self.priority,
            constraint_field="tools" if schema is None else schema_field,
            cut_max_tokens=True,  # agents ask for far more than they expect to need
        )
