"""The journal's listener, and the Ray actor that holds it."""

import asyncio
import secrets
import time
from functools import partial
from typing import NamedTuple

import ray

from kvferry.cluster.journal.connection import BEAT_SECONDS, Connection
from kvferry.cluster.journal.records import Journal
from kvferry.cluster.manager_actor import ABANDONED_SECONDS, end_when
from kvferry.cluster.tasks import spawn


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes  # it travels only inside Ray


class IngressConnection(Connection):
    def __init__(self, journal: Journal, secret: bytes) -> None:
        super().__init__(partial(journal.handle, self), expected=secret)
        self._journal = journal

    def greeted(self) -> None:
        self._journal.ingresses.append(self)
        self.closed.add_done_callback(lambda _: self._journal.disconnect(self))


class JournalServer:
    def __init__(self, budget: int, seconds: float) -> None:
        self.journal = Journal(budget, seconds)
        self._visited = time.monotonic()

    async def open(self, host: str) -> Address:
        secret = secrets.token_bytes()
        accept = partial(IngressConnection, self.journal, secret)
        self._server = await asyncio.get_running_loop().create_server(accept, host, 0)
        self._sweeper = spawn(self._sweep())
        return Address(host, self._server.sockets[0].getsockname()[1], secret)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            self.journal.sweep()
            if self.journal.ingresses:
                self._visited = time.monotonic()


class JournalActor(JournalServer):
    """Detached, so that it outlives every ingress. It ends itself once it has been without one for a while."""

    def __init__(self, budget: int, seconds: float) -> None:
        super().__init__(budget, seconds)
        self._opening: asyncio.Task[Address] | None = None
        end_when(lambda: time.monotonic() - self._visited > ABANDONED_SECONDS)

    async def address(self) -> Address:
        self._opening = self._opening or spawn(self.open(ray.util.get_node_ip_address()))
        return await asyncio.shield(self._opening)
