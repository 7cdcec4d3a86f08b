"""How a request's tokens are chosen, and when it ends."""

import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator


class StructuredOutputsParams(BaseModel):
    """What a reply is held to: a JSON schema, a regular expression, a list of choices or a grammar. Set exactly one."""

    model_config = ConfigDict(extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True)

    json_schema: dict[str, Any] | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None  # in GBNF or Lark

    @field_validator("json_schema", mode="before")
    @classmethod
    def _read_text(cls, given: Any) -> Any:
        try:
            return json.loads(given) if isinstance(given, str) else given
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The schema is not valid JSON: {error}") from None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        given = (self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(each is not None for each in given) != 1:
            raise ValueError("Set exactly one of json, json_object, regex, choice and grammar")
        return self

    @property
    def is_json(self) -> bool:
        return self.json_schema is not None or bool(self.json_object)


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
    bad_words: list[Annotated[str, Field(pattern=r"\S")]] = Field(default=[], fail_fast=True)

    @field_validator("stop", "stop_token_ids", "bad_words", mode="before")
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
