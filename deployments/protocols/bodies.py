"""JSON bodies, in and out. Limits are applied before the work that they would make costly."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any, ClassVar, TypeVar, get_args

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.protocols.lists import check_lists
from kvferry.deployments.refusals import Refusal, over_limit
from kvferry.engine.errors import InvalidRequest, explain, suggestion

Json = dict[str, Any]
B = TypeVar("B", bound=BaseModel)
MANY_VALUES = 100_000  # that take tens of milliseconds to parse
NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))


class Body(BaseModel):
    """A null field counts as absent. A field that we don't know is refused: it might be meant to change the result."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    ignored: ClassVar[frozenset[str]] = frozenset()  # fields that never change a result
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # fields that don't at these values
    remedies: ClassVar[dict[str, str]] = {}  # for their other values
    queues: ClassVar[bool] = True  # so a full queue refuses it unread
    prompt_fields: ClassVar[frozenset[str]] = frozenset()  # those that may hold several prompts, or token ids

    model: str | None = None
    _size: int = 0

    @property
    def size(self) -> int:
        """In bytes, as it was sent."""
        return self._size

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("The body must be a JSON object")
        kept: Json = {}
        for key, value in given.items():
            if key in cls.model_fields:
                kept |= {} if value is None else {key: value}
            elif value is not None and key not in cls.ignored and value not in cls.neutral.get(key, ()):
                known = cls.remedies.get(key, "Leave it out.")
                remedy = known if key in cls.neutral else suggestion(key[:100], cls.model_fields)
                raise InvalidRequest(
                    f"The field '{key[:100]}' is not supported. {remedy}", key[:100], "unsupported_parameter"
                )
        return kept


def known_type(union: Any, remedy: str, default: Callable[[Json], str] | None = None) -> BeforeValidator:
    """For a union of models that `type` tells apart. It refuses the other types with a remedy."""
    kinds = get_args(union) or (union,)
    names = [name for kind in kinds for name in get_args(kind.model_fields["type"].annotation)]

    def check(given: Any) -> Json:
        if not isinstance(given, dict):
            raise ValueError("It must be an object with a type")
        name = given.get("type") or (default and default(given))
        if name not in names:
            raise ValueError(f"The type {repr(name)[:100]} is not supported. {remedy}")
        return given | {"type": name}

    return BeforeValidator(check)


def text_as(wrap: Callable[[str], Json], item: Any) -> BeforeValidator:
    """For a list that may be given as one string. A union would report a bad item as a failure to be a string."""
    return BeforeValidator(lambda given: [wrap(given)] if isinstance(given, str) else given, str | list[item])


def error_body(refusal: Refusal) -> Json:
    """OpenAI's shape, which a route uses unless its protocol has its own."""
    status = refusal.status
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}}


def check_size(size: int, limits: LimitSettings) -> None:
    if size > limits.max_body_size:
        raise over_limit(f"The request has {size:,} bytes or more", "max_body_size", limits)


def read_json(raw: bytes, limits: LimitSettings, prompt_fields: Collection[str] | None = None) -> Any:
    """With `prompt_fields`, only those may hold more values than `max_list_items` allows for."""
    check_size(len(raw), limits)
    values = _check_shape(raw, limits)
    most = limits.max_list_items + limits.max_json_members + limits.max_prompts
    if prompt_fields is not None and values > most and (others := values - _token_ids(raw, prompt_fields)) > most:
        raise over_limit(f"The body has {others:,} values outside its prompts", "max_list_items", limits)
    try:
        return json.loads(raw.decode("utf-8-sig"), parse_int=_integer if values > MANY_VALUES else None)
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}. Send a JSON object.", code="invalid_json") from None


def read_body(kind: type[B], raw: bytes, limits: LimitSettings) -> B:
    body = parse(kind, read_json(raw, limits, getattr(kind, "prompt_fields", ())), limits)
    if isinstance(body, Body):
        body._size = len(raw)
    return body


def parse(kind: type[B], given: Any, limits: LimitSettings | None = None) -> B:
    """With `limits`, its lists are checked first."""
    if limits and isinstance(given, dict):
        check_lists(given, getattr(kind, "prompt_fields", ()), limits)
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
    if isinstance(cause := problem.get("ctx", {}).get("error"), InvalidRequest):
        raise cause
    raise InvalidRequest(explain([problem]), str(problem["loc"][0]) if problem["loc"] else None)


def _integer(text: str) -> int:
    """The parser lets other threads run only when it calls Python code."""
    return int(text)


def _token_ids(raw: bytes, fields: Collection[str]) -> int:
    """How many these fields hold, without parsing."""
    patterns = [rb'"%b"\s*:\s*\[[-\d\s,\[\]]*' % field.encode() for field in fields]
    return sum(raw.count(b",", *found.span()) for pattern in patterns for found in re.finditer(pattern, raw))


def _check_shape(raw: bytes, limits: LimitSettings) -> int:
    """Returns about its number of values. It doesn't parse: megabytes of empty arrays would become a gigabyte."""
    smallest = min(limits.max_json_containers, limits.max_json_members, limits.max_json_values)
    if len(raw) < min(smallest, MANY_VALUES) and raw.count(b"[") + raw.count(b"{") <= limits.max_json_depth:
        return raw.count(b",") + 1
    marks = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, NOT_STRUCTURE)
    codes = np.frombuffer(marks, np.uint8)
    codes = codes[~np.logical_xor.accumulate(codes == ord('"'))]  # those outside strings
    opens = (codes == ord("[")) | (codes == ord("{"))
    values = int(np.count_nonzero(codes == ord(","))) + 1
    for count, what, key in (
        (np.count_nonzero(opens), "objects and arrays", "max_json_containers"),
        (np.count_nonzero(codes == ord(":")), "keys", "max_json_members"),
        (values, "values", "max_json_values"),
    ):
        if count > getattr(limits, key):
            raise over_limit(f"The body has {count:,} {what}", key, limits)
    # Only so many brackets can come before the JSON ends or turns out to be invalid.
    brackets = opens[opens | (codes == ord("]")) | (codes == ord("}"))][: 2 * limits.max_json_containers]
    if (depth := np.where(brackets, 1, -1).cumsum().max(initial=0)) > limits.max_json_depth:
        raise over_limit(f"The body is nested {depth:,} deep", "max_json_depth", limits)
    return values
