"""Joins a choice's gathered events under load: every stop on the way to the client pays for each event."""

from kvferry.cluster.messages import Moved
from kvferry.engine.request import TokenEvent

MOST_SEPARATE = 256  # events in one message. Up to this, each step's tokens stay an event of their own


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
