"""The room that an ingress has for requests. One gets all that it needs, or a 429 before any work for its prompts."""

from typing import Self

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.refusals import Unavailable

SMALL_BODY = 16 << 10  # bytes of each body that don't count, so that large bodies can't keep small ones out
QUEUE_FULL = "The queue is full, with {:,} prompts. Try again shortly."
TOO_MANY_BYTES = "Other requests' bodies take up {:,} bytes. Try again shortly, or raise limits.max_pending_size."


class Budget:
    def __init__(self, limit: int, refusal: str) -> None:
        self.used, self._limit, self._refusal = 0, limit, refusal

    def check(self, more: int, held: int = 0) -> None:
        """A request that has the budget to itself may take any amount."""
        if self.used > held and self.used + more > self._limit:
            raise Unavailable(self._refusal.format(self.used - held), 429, "queue_full")


class Share:
    """What one request holds of a budget. Leaving the context gives it back."""

    def __init__(self, budget: Budget, uncounted: int = 0) -> None:
        self.held, self._budget, self._uncounted = 0, budget, uncounted

    def resize(self, amount: int, force: bool = False) -> None:
        more = max(0, amount - self._uncounted) - self.held
        if more > 0 and not force:
            self._budget.check(more, self.held)
        self._budget.used += more
        self.held += more

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)


class Admission:
    def __init__(self, limits: LimitSettings) -> None:
        self.queue = Budget(limits.max_queue, QUEUE_FULL)  # of prompts
        self._bytes = Budget(limits.max_pending_size, TOO_MANY_BYTES)

    def body(self) -> Share:
        """Resize it to the bytes that have come."""
        return Share(self._bytes, SMALL_BODY)
