"""Lets requests in while the queue has room, and streams their events."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.dispatch.request_group import RequestGroup
from kvferry.deployments.dispatch.request_state import RequestState
from kvferry.deployments.dispatch.router import Router
from kvferry.deployments.refusals import Unavailable
from kvferry.engine.request import Request, TokenEvent

Events = AsyncGenerator[list[TokenEvent], None]

POLL_SECONDS = 1.0

logger = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, router: Router, limits: LimitSettings) -> None:
        self.router, self._limits = router, limits
        self.queued = 0  # prompts that have had no token yet
        # Suspects run one at a time, so that the one that kills replicas takes no other with it.
        self._quarantine = asyncio.Lock()

    @contextmanager
    def queueing(self, prompts: int) -> Iterator[Callable[[], None]]:
        """Places in the queue, and a function that gives one back early. An empty queue takes any request."""
        if self.queued and self.queued + prompts > self._limits.max_queue:
            raise Unavailable(f"The queue is full, with {self.queued:,} prompts. Try again shortly.", 429, "queue_full")

        def leave(count: int = 1) -> None:
            nonlocal prompts
            self.queued, prompts = self.queued - count, prompts - count

        self.queued += prompts
        try:
            yield leave
        finally:
            leave(prompts)

    async def start(self, requests: Sequence[Request]) -> Events:
        """The requests' events, in batches as they arrive. Closing it aborts what is unfinished."""
        batches = self._generate(requests)
        await anext(batches)  # so that a full queue is an error before any response has begun
        return batches

    async def watch(self) -> None:
        while True:
            try:
                await self.router.directory.refresh()
                self.router.rebalance()
            except Exception:
                logger.exception("Couldn't poll the engine replicas.")
            await asyncio.sleep(POLL_SECONDS)

    async def _generate(self, requests: Sequence[Request]) -> Events:
        with self.queueing(len(requests)) as leave_queue:
            group = RequestGroup(leave_queue, self._limits.max_unread_tokens)
            for request in requests:
                group.add(request.id, RequestState(request, self.router, self._quarantine, group.deliver))
            try:
                yield []
                while batch := await group.next_events():
                    yield batch
            finally:
                group.end()
