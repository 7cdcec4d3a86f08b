"""An ingress's picture of the tokenizer's replicas, or of the detokenizer's."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvferry.cluster.liveness.actors import until_actor_lost
from kvferry.cluster.liveness.heartbeat import Contact
from kvferry.cluster.liveness.observer import Loss, Observer
from kvferry.cluster.tasks import Coalesced, spawn

LIST_SECONDS = 3.0
DELISTING_SECONDS, DELISTING_TRIES = 0.5, 20

logger = logging.getLogger(__name__)


class Frontend:
    """Serve routes the calls. This keeps track of whether any replica is there to take them."""

    def __init__(self, name: str, handle: DeploymentHandle[Any]) -> None:
        self.name, self.handle = name, handle
        self.listing = Coalesced(self._list)
        self._observers: dict[Contact, Observer] = {}
        self._calls: set[asyncio.Timeout] = set()

    @property
    def serving(self) -> list[Contact]:
        return [contact for contact, observer in self._observers.items() if not observer.is_suspect]

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """Around a call. One to a silent node would wait for ever, so all raise when a replica is lost that way."""
        call = asyncio.timeout(None)
        try:
            async with call:
                self._calls.add(call)
                yield
        except TimeoutError:
            if not call.expired():
                raise
            raise RayServeException(f"The node of a {self.name} went silent.") from None
        finally:
            self._calls.discard(call)

    async def _list(self) -> None:
        with suppress(TimeoutError):
            for contact in await self._ping(LIST_SECONDS):
                if contact in self._observers:
                    self._observers[contact].heard()
                else:
                    self._observers[contact] = Observer(contact)
                    spawn(self._follow(self._observers[contact]))

    async def _ping(self, seconds: float) -> list[Contact]:
        try:
            results = await self.handle.broadcast("ping").results_async(timeout_s=seconds, return_exceptions=True)
        except RayServeException:  # it has no replica
            return []
        return [result for result in results if isinstance(result, Contact)]

    async def _follow(self, observer: Observer) -> None:
        loss = await until_actor_lost(observer)
        del self._observers[observer.contact]
        logger.warning("Lost a %s (pid %d on %s): %s.", self.name, *observer.contact[:2], loss.value)
        if loss is Loss.SILENT:
            await self._until_delisted()
            for call in self._calls:
                if not call.expired():
                    call.reschedule(0)

    async def _until_delisted(self) -> None:
        """Until Serve has dropped a silent replica, a call that is made again may go to it again."""
        for _ in range(DELISTING_TRIES):
            with suppress(TimeoutError):
                await self._ping(DELISTING_SECONDS)
                return
