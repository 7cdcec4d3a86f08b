"""Gathers events, and under load joins a choice's: every stop on the way to the client pays for each one."""

from kvferry.cluster.messages import Moved
from kvferry.engine.request import TokenEvent

GATHER_SECONDS = 0.05  # a message through the graph costs milliseconds of CPU, however few tokens it carries
LONGEST_GATHER_SECONDS = 0.15
WRITES_PER_CORE = 60  # to clients, in a second
MOST_SEPARATE = 256  # events in one message. Up to this, each step's tokens stay an event of their own


def gather_seconds(streams: int, model_cores: int | None) -> float:
    """If the model runs on the host's cores, each write to a client slows it, so many streams get fewer writes."""
    if model_cores is None:
        return GATHER_SECONDS
    return min(max(GATHER_SECONDS, streams / (WRITES_PER_CORE * model_cores)), LONGEST_GATHER_SECONDS)


def coalesced(notices: list[TokenEvent | Moved]) -> list[TokenEvent | Moved]:
    """It changes the events that it keeps."""
    if len(notices) <= MOST_SEPARATE:
        return notices
    kept: list[TokenEvent | Moved] = []
    firsts: dict[tuple[str, int], TokenEvent] = {}
    for notice in notices:
        if isinstance(notice, Moved) or notice.error:
            kept.append(notice)
            continue
        first = firsts.setdefault((notice.request_id, notice.choice), notice)
        if first is notice:
            kept.append(notice)
            continue
        first.token_ids += notice.token_ids
        first.finish_reason, first.stop_reason = notice.finish_reason, notice.stop_reason
        if notice.logprobs:
            first.logprobs = (*first.logprobs, *notice.logprobs)
    return kept
