"""Applies `hf_overrides` to the contents of a config.json."""

from collections.abc import Mapping
from typing import Any

ROPE_KEYS = ("rope_scaling", "rope_parameters")  # the older name and the newer


def overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override replaces its key, but for a nested config such as `text_config`, which is updated in turn."""
    merged = config | dict(overrides)
    for key, value in overrides.items():
        if key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict):
            merged[key] = overridden(config[key], value)
    if overrides.keys() & {*ROPE_KEYS, "rope_theta"}:
        rope = _rope(config, overrides)
        merged = {key: value for key, value in merged.items() if key not in ROPE_KEYS} | rope
    return merged


def _rope(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The override wins whichever spelling each side uses, and new scaling keeps the model's own theta."""
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    given = next((overrides[key] or {} for key in ROPE_KEYS if key in overrides), own)
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        return {"rope_parameters": given}  # one set for each kind of layer, or a mistake for transformers to name
    theta = overrides.get("rope_theta") or given.get("rope_theta") or own.get("rope_theta")
    # Only under its older name does a family with several kinds of layer apply it to the right ones.
    return {"rope_scaling": given | ({"rope_theta": theta} if theta else {}) or None}
