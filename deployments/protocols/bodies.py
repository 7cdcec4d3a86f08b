"""JSON bodies, in and out. Limits are applied before the work that they would make costly."""

import json
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.refusals import Refusal, over_limit
from kvferry.engine.errors import InvalidRequest, explain

B = TypeVar("B", bound=BaseModel)
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))


def error_body(refusal: Refusal) -> dict[str, Any]:
    """OpenAI's shape, which every HTTP route uses."""
    status = refusal.status
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}}


def check_size(size: int, limits: LimitSettings) -> None:
    if size > limits.max_body_size:
        raise over_limit(f"The request has {size:,} bytes or more", "max_body_size", limits)


def read_json(raw: bytes, limits: LimitSettings) -> Any:
    check_size(len(raw), limits)
    _check_shape(raw, limits)
    try:
        return json.loads(raw.decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}. Send a JSON object.", code="invalid_json") from None


def parse(kind: type[B], given: Any) -> B:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), InvalidRequest):
        raise cause
    raise InvalidRequest(explain([problem]), str(problem["loc"][0]) if problem["loc"] else None)


def _check_shape(raw: bytes, limits: LimitSettings) -> None:
    """Without parsing: a few megabytes of empty arrays would become a gigabyte of lists."""
    marks = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, NOT_STRUCTURE)
    codes = np.frombuffer(marks, np.uint8)
    codes = codes[~np.logical_xor.accumulate(codes == ord('"'))]  # those outside strings
    opens = (codes == ord("[")) | (codes == ord("{"))
    for count, what, key in (
        (np.count_nonzero(opens), "objects and arrays", "max_json_containers"),
        (np.count_nonzero(codes == ord(":")), "keys", "max_json_members"),
        (np.count_nonzero(codes == ord(",")) + 1, "values", "max_json_values"),
    ):
        if count > getattr(limits, key):
            raise over_limit(f"The body has {count:,} {what}", key, limits)
    # Only so many brackets can come before the JSON ends or turns out to be invalid.
    brackets = opens[opens | (codes == ord("]")) | (codes == ord("}"))][: 2 * limits.max_json_containers]
    if (depth := np.where(brackets, 1, -1).cumsum().max(initial=0)) > limits.max_json_depth:
        raise over_limit(f"The body is nested {depth:,} deep", "max_json_depth", limits)
