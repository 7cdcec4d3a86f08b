"""The limits on a body's lists. They are checked before the body is validated, which costs far more for each item."""

from collections.abc import Collection
from typing import Any

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.refusals import over_limit

# The fields that have a limit of their own, in any protocol.
OWN_LIMITS = {
    "messages": "max_messages",
    "input": "max_messages",
    "tools": "max_tools",
    "stop": "max_stop_strings",
    "stop_sequences": "max_stop_strings",
    "stop_token_ids": "max_stop_token_ids",
    "logit_bias": "max_logit_bias",
    "bad_words": "max_bad_words",
}


def check_length(field: str, length: int, limits: LimitSettings) -> None:
    if length > getattr(limits, OWN_LIMITS[field]):
        raise over_limit(f"{field} has {length:,} entries", OWN_LIMITS[field], limits, field)


def check_lists(body: dict[str, Any], prompt_fields: Collection[str], limits: LimitSettings) -> None:
    """`prompt_fields` may hold token ids, which only the context bounds."""
    items = 0
    for field, value in body.items():
        if field in prompt_fields:
            _check_prompts(field, value, limits)
            continue
        if field in OWN_LIMITS and isinstance(value, list | dict):
            check_length(field, len(value), limits)
        items = count_items(field[:100], value, limits, items)
    constraint = body.get("structured_outputs")
    _check_schema_text("guided_json", body.get("guided_json"), limits)
    if isinstance(constraint, dict):
        for name in ("json", "json_schema"):
            _check_schema_text("structured_outputs", constraint.get(name), limits)


def count_items(field: str, value: Any, limits: LimitSettings, items: int = 0) -> int:
    """Add the items of all the lists in `value` to `items`. It stops at the limit, so it takes little time."""
    unread = [value]
    while unread:
        value = unread.pop()
        if isinstance(value, dict):
            unread += value.values()
        elif isinstance(value, list):
            items += len(value)
            check_items(field, items, limits)
            unread += value
    return items


def check_items(field: str, items: int, limits: LimitSettings) -> None:
    if items > limits.max_list_items:
        raise over_limit(f"With {field}, the request's lists have {items:,} items", "max_list_items", limits, field)


def _check_prompts(field: str, value: Any, limits: LimitSettings) -> None:
    if isinstance(value, list) and len(value) > limits.max_prompts and not isinstance(value[0], int):
        raise over_limit(f"There are {len(value):,} prompts", "max_prompts", limits, field)


def _check_schema_text(field: str, schema: Any, limits: LimitSettings) -> None:
    """A schema may come as JSON inside a string, where the limits on the body's own JSON don't reach."""
    if isinstance(schema, str) and len(schema) > limits.max_schema_size:
        raise over_limit(f"The constraint has {len(schema):,} bytes", "max_schema_size", limits, field)
