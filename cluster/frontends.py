"""An ingress's picture of the tokenizer's replicas, or of the detokenizer's."""

import asyncio
import logging
from collections import deque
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

logger = logging.getLogger(__name__)
lost_actors: deque[str] = deque(maxlen=1000)  # Serve's router in this process avoids them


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
        with suppress(RayServeException, TimeoutError):  # it has no replica, or one is slow
            calls = self.handle.broadcast("ping")
            for answer in await calls.results_async(timeout_s=LIST_SECONDS, return_exceptions=True):
                if isinstance(answer, Contact):
                    self._hear(answer)

    def _hear(self, contact: Contact) -> None:
        if contact in self._observers:
            self._observers[contact].heard()
        elif contact.actor not in lost_actors:
            self._observers[contact] = Observer(contact)
            spawn(self._follow(self._observers[contact]))

    async def _follow(self, observer: Observer) -> None:
        loss = await until_actor_lost(observer)
        del self._observers[observer.contact]
        lost_actors.append(observer.contact.actor)
        logger.warning("Lost a %s (pid %d on %s): %s.", self.name, *observer.contact[:2], loss.value)
        if loss is Loss.SILENT:
            for call in self._calls:
                if not call.expired():
                    call.reschedule(0)
