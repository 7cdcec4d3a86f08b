"""How a request's tokens are chosen, and when it ends."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from kvferry.engine.sampling.constraints import StructuredOutputsParams


class SamplingParams(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False)

    n: int = Field(default=1, ge=1)
    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, ge=0, le=1)  # 0 is greedy
    top_k: int = Field(default=0, ge=-1)  # 0 and -1 keep every token
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=0.001, le=1000)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default={}, fail_fast=True)
    min_tokens: int = Field(default=0, ge=0)
    max_tokens: int | None = Field(default=16, ge=0)  # None runs to the end of the context; 0 only scores the prompt
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default=[], fail_fast=True)
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = Field(default=None, ge=0)
    prompt_logprobs: int | None = Field(default=None, ge=0)
    structured_outputs: StructuredOutputsParams | None = None

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [] if given in (None, "") else [given] if isinstance(given, str) else given

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _as_dict(cls, given: Any) -> Any:
        return {} if given is None else given

    @model_validator(mode="after")
    def _min_within_max(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}). Raise max_tokens"
            )
        return self

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)
