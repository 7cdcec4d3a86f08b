"""Warnings about environment variables that look meant for us, and would be ignored."""

import logging
import os

from kvferry.engine.errors import suggestion

VARIABLES = ("KVFERRY_API_KEY", "KVFERRY_CACHE_DIR")

logger = logging.getLogger(__name__)


def warn_of_mistyped_variables() -> None:
    for name in os.environ.keys() - VARIABLES:
        if name.startswith("KVFERRY_") or any(_within_edits(name.upper(), known, 2) for known in VARIABLES):
            logger.warning("The environment variable %s is ignored. %s", name, suggestion(name.upper(), VARIABLES))


def _within_edits(first: str, second: str, edits: int) -> bool:
    common = len(os.path.commonprefix([first, second]))  # noqa: RUF071 - by character is what we want
    first, second = first[common:], second[common:]
    if not (first and second and edits):
        return max(len(first), len(second)) <= edits
    shorter = ((first[1:], second), (first, second[1:]), (first[1:], second[1:]))
    return any(_within_edits(*pair, edits - 1) for pair in shorter)
