"""Lets requests in while the queue has room, and streams their events."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence

from kvferry.cluster.config import LimitSettings
from kvferry.deployments.dispatch.admission import Admission, Share
from kvferry.deployments.dispatch.request_group import RequestGroup
from kvferry.deployments.dispatch.request_state import Call, RequestState
from kvferry.deployments.dispatch.router import Router
from kvferry.deployments.dispatch.turns import Turns
from kvferry.deployments.refusals import Unavailable, status_of
from kvferry.deployments.telemetry.record import CANCELLED, current_record
from kvferry.engine.request import Request, TokenEvent

Events = AsyncGenerator[list[TokenEvent], None]

POLL_SECONDS = 1.0
# Prompts that are routed in one turn of the event loop. The HTTP server accepts only one connection in a turn, so
# calls with several prompts get few: or else every new request would wait until all those prompts had gone.
SINGLE_PROMPTS = 32
BULK_PROMPTS = 2

logger = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, router: Router, limits: LimitSettings) -> None:
        self.router, self._limits = router, limits
        self.admission = Admission(limits)
        self.closed: Unavailable | None = None  # once it is set, every new call gets it
        self._groups: set[RequestGroup] = set()
        self._single, self._bulk = Turns(SINGLE_PROMPTS), Turns(BULK_PROMPTS)
        # Suspects run one at a time, so that the one that kills replicas takes no other with it.
        self._quarantine = asyncio.Lock()

    @property
    def queued(self) -> int:
        """Prompts that have had no token yet from a replica that decodes."""
        return self.admission.queue.used

    @property
    def open_calls(self) -> int:
        """Those that have been admitted and not yet closed."""
        return len(self._groups)

    def admit(self, prompts: int, force: bool = False) -> RequestGroup:
        """Take a place in the queue for each prompt, or raise. Pass the group to `start`, or close it."""
        if self.closed:
            raise self.closed.with_traceback(None)
        places = Share(self.admission.queue)
        places.resize(prompts, force)
        group = RequestGroup(places, current_record(), self._limits.max_unread_tokens, self._groups.discard)
        self._groups.add(group)
        return group

    async def start(self, group: RequestGroup, requests: Sequence[Request]) -> Events:
        """The requests' events, in batches as they arrive. Closing it aborts what is unfinished."""
        batches = self._generate(group, requests)
        await anext(batches)  # so that closing it runs its `finally`, however early
        return batches

    def end_all(self, error: Exception) -> None:
        for group in self._groups:
            group.end(error)

    async def watch(self) -> None:
        while True:
            try:
                await self.router.directory.refresh()
                self.router.rebalance()
            except Exception:
                logger.exception("Couldn't poll the engine replicas.")
            await asyncio.sleep(POLL_SECONDS)

    async def _generate(self, group: RequestGroup, requests: Sequence[Request]) -> Events:
        record = group.record
        with record.hold(), group:
            if group.failure:  # it was ended while it was tokenized
                raise group.failure
            record.dispatched = time.monotonic()
            record.prompt_tokens = sum(len(request.prompt) for request in requests)
            turns = self._single if len(requests) == 1 else Turns(BULK_PROMPTS, within=self._bulk)
            call = Call(self.router, self._quarantine, turns, group.deliver, record)
            for request in requests:
                group.add(request.id, RequestState(request, call))
            unfinished = sum(len(request.choices) for request in requests)
            try:
                yield []
                while batch := await group.next_events():
                    yield batch
            except Exception as error:
                record.fail(*status_of(error))
                raise
            finally:
                if record.finish_reasons.total() < unfinished:
                    record.fail(CANCELLED)
