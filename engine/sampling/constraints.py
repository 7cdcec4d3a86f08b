"""What a reply may be held to: a JSON schema, a regular expression or a list of choices."""

import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator


class StructuredOutputsParams(BaseModel):
    """Set exactly one."""

    model_config = ConfigDict(extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True)

    json_schema: dict[str, Any] | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)

    @field_validator("json_schema", mode="before")
    @classmethod
    def _read_text(cls, given: Any) -> Any:
        try:
            return json.loads(given) if isinstance(given, str) else given
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The schema is not valid JSON: {error}") from None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if sum(each is not None for each in (self.json_schema, self.json_object or None, self.regex, self.choice)) != 1:
            raise ValueError("Set exactly one of json, json_object, regex and choice")
        return self
