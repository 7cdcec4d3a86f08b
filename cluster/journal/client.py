"""An ingress's way to the journal. Nothing here waits for the journal, or fails when it is down."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version

from ray.exceptions import RayError

from kvferry.cluster.journal.connection import Connection
from kvferry.cluster.journal.messages import FromIngress, FromJournal
from kvferry.cluster.journal.server import Address, JournalActor
from kvferry.cluster.manager_actor import HEAD_NODE, NamedActor

RETRY_SECONDS = 0.25
CONNECT_SECONDS = 30.0  # the actor may have to start

logger = logging.getLogger(__name__)


class JournalClient:
    def __init__(self, origin: str, locate: Callable[[], Awaitable[Address]] | None) -> None:
        """Only a server of the same `origin` can read what this one journals. Without `locate`, there is no journal."""
        self.origin, self._locate = origin, locate
        self._connection: Connection | None = None

    @classmethod
    def of_actor(cls, application: str, model_digest: str, budget: int, seconds: float) -> "JournalClient":
        # What it holds is for one model and one release, and an update may meet the old actor.
        origin = f"v1-{version('kvferry')}-{application}-{model_digest}"
        name = f"journal-{origin}-{budget}-{seconds:g}"
        actor = NamedActor(JournalActor, name, (budget, seconds), resources=HEAD_NODE, scheduling_strategy="DEFAULT")

        async def locate() -> Address:
            call = await asyncio.to_thread(actor.call, JournalActor.address)  # creating the actor blocks
            return Address(*await asyncio.wrap_future(call))

        return cls(origin, locate if budget else None)

    @property
    def is_enabled(self) -> bool:
        return self._locate is not None

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def send(self, message: FromIngress) -> None:
        """It is dropped if there is no connection."""
        if self._connection:
            self._connection.send(message)

    async def run(self, receive: Callable[[FromJournal], None], connected: Callable[[], None]) -> None:
        """Keep a connection. The journal remembers nothing of this ingress when `connected` is called."""
        while self._locate:
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    host, port, secret = await self._locate()
                    connect = partial(Connection, receive, greeting=secret)
                    _, connection = await asyncio.get_running_loop().create_connection(connect, host, port)
            except (RayError, OSError):
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self._connection = connection
            try:
                connected()
                await connection.closed
            finally:
                self._connection = None
                connection.close()
            logger.warning("The connection to the journal was lost. Streams go on, and will be journalled again.")
            await asyncio.sleep(RETRY_SECONDS)
