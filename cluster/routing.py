"""Which replica a request goes to, by load and cached prefix."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvferry.cluster.config import PoolSettings, Role

# Cached tokens that a replica lacks and another has count as more requests, up to a limit: past that, a hot prefix is
# copied to the next replica and doesn't pile onto one. A system prompt that all have doesn't use up the limit.
TOKENS_PER_REQUEST = 128
MOST_AFFINITY = 3.5
ADAPTER_TOKENS = 320  # what a replica that has a request's LoRA adapter counts as having cached


class Candidate(NamedTuple):
    name: str
    pool: str
    load: int  # requests running or waiting
    waiting: int
    cached: int = 0  # tokens of this request's prompt


class Route(NamedTuple):
    replica: str | None  # None: wait for one
    wake: list[str]  # pools that have no replica, and are needed


def route(stage: Role, candidates: Sequence[Candidate], pools: Mapping[str, PoolSettings]) -> Route:
    able = {name: pool for name, pool in pools.items() if pool.does(stage)}
    usual = [each for each in candidates if each.pool in able and not able[each.pool].overflow]
    spare = [each for each in candidates if each.pool in able and able[each.pool].overflow]
    asleep = [name for name in able if all(each.pool != name for each in candidates)]
    full = all(each.waiting >= able[each.pool].target_queue_depth for each in usual)
    listed = usual + spare if full else usual
    most_cached = max((each.cached for each in listed), default=0)

    def cost(each: Candidate) -> tuple[bool, float]:
        lack = min((most_cached - each.cached) / TOKENS_PER_REQUEST, MOST_AFFINITY)
        return each.waiting > 0, (each.load + each.waiting + 1) / able[each.pool].weight + lack

    best = min(listed, key=cost, default=None)
    wake = [name for name in asleep if not able[name].overflow] if all(each.waiting for each in usual) else []
    wake_spare = [name for name in asleep if able[name].overflow] if full else []
    if not usual:  # one of each kind is enough until it has a queue
        wake, wake_spare = wake[:1], [] if spare else wake_spare[:1]
    return Route(best.name if best else None, wake + wake_spare)
