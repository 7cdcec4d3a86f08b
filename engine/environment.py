"""Warnings about environment variables that look meant for us, and would be ignored."""

import difflib
import logging
import os

from kvferry.engine.errors import suggestion

VARIABLES = ("KVFERRY_AMX", "KVFERRY_API_KEY", "KVFERRY_CACHE_DIR", "KVFERRY_HANG_TIMEOUT_S")
TWO_TYPOS = 0.86  # how alike a name still is

logger = logging.getLogger(__name__)


def warn_of_mistyped_variables() -> None:
    for name in os.environ.keys() - VARIABLES:
        if name.startswith("KVFERRY_") or difflib.get_close_matches(name.upper(), VARIABLES, cutoff=TWO_TYPOS):
            logger.warning("The environment variable %s is ignored. %s", name, suggestion(name.upper(), VARIABLES))
