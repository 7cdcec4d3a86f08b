"""A line in the log every so often, while there is work."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

SECONDS = 10
LINE = "Running %d, waiting %d, swapped %d. KV in use: %.1f%%. %.1f tokens/s on %d replica(s)."

logger = logging.getLogger(__name__)


async def log_activity(look: Callable[[], dict[str, Any]]) -> None:
    """`look` gives what /v1/cluster does."""
    tokens, then = None, time.monotonic()
    while True:
        cluster = look()
        replicas, generated, now = cluster["replicas"], cluster["counters"]["generated_tokens"], time.monotonic()
        running, waiting, swapped = (sum(each[key] for each in replicas) for key in ("running", "waiting", "swapped"))
        held, total = (sum(each["blocks"][key] for each in replicas if each["blocks"]) for key in ("held", "total"))
        if tokens is not None and (running or waiting or cluster["queued"] or generated != tokens):
            in_use, rate = 100 * held / max(1, total), (generated - tokens) / (now - then)
            logger.info(LINE, running, waiting, swapped, in_use, rate, len(replicas))
        tokens, then = generated, now
        await asyncio.sleep(SECONDS)
