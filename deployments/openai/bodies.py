"""From bytes to a checked body. Limits are applied before the work that they would make costly."""

import json
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.openai.schema import Body
from kvferry.engine.errors import InvalidRequest, explain
from kvferry.engine.sizes import format_size

B = TypeVar("B", bound=Body)
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))


def over_limit(what: str, key: str, limits: LimitSettings, param: str | None = None) -> InvalidRequest:
    limit = getattr(limits, key)
    return InvalidRequest(
        f"{what}, above this server's limit of {format_size(limit) if key.endswith('_size') else f'{limit:,}'}. "
        f"Ask for less, or raise limits.{key}.",
        param,
        "request_too_large" if key == "max_body_size" else "limit_exceeded",
    )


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
