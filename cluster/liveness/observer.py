"""Follows a process from any node, through a connection to its watchdog."""

import asyncio
import contextlib
from enum import Enum

from kvferry.cluster.liveness import watchdog
from kvferry.cluster.liveness.heartbeat import Contact, hang_timeout
from kvferry.cluster.tasks import spawn

TICK_SECONDS = 0.5
SILENT_TIMEOUTS = 1.5  # a watchdog on a node that runs would have acted by then
RECONNECT_SECONDS = 0.02
FENCE_SECONDS = 600  # long before that, Ray counts the node as dead, and its processes exit when they learn of it


class Loss(Enum):
    DIED = "its process ended"
    HUNG = "it hung, and was killed"
    SILENT = "its node went silent"


class Observer:
    """The watchdog shares no GIL with the process and does next to no work, so load doesn't silence it."""

    def __init__(self, contact: Contact) -> None:
        self.contact = contact
        self._limit = SILENT_TIMEOUTS * hang_timeout()
        self._silence = 0.0  # in ticks of this event loop, so that a stall of our own counts as one
        self._verdict = watchdog.WELL
        self._writer: asyncio.StreamWriter | None = None
        self._given_up = False

    @property
    def is_suspect(self) -> bool:
        """It may yet recover, but should get no new work."""
        return self._verdict != watchdog.WELL or self._silence > self._limit / 2

    def heard(self) -> None:
        """The process has answered in some other way."""
        self._silence = 0.0

    async def until_lost(self) -> Loss:
        """A process that is lost by silence is fenced: its watchdog kills it as soon as its node runs again."""
        listening = spawn(self._listen())
        try:
            while self._silence <= self._limit:
                await asyncio.wait([listening], timeout=TICK_SECONDS)
                if listening.done():
                    return listening.result()
                self._silence += TICK_SECONDS
        except asyncio.CancelledError:
            listening.cancel()
            raise
        self._given_up = True
        self._send_fence()
        asyncio.get_running_loop().call_later(FENCE_SECONDS, listening.cancel)
        return Loss.SILENT

    def _send_fence(self) -> None:
        if self._given_up and self._writer and not self._writer.is_closing():
            self._writer.write(self.contact.secret.encode())

    async def _listen(self) -> Loss:
        while True:
            try:
                reader, self._writer = await asyncio.open_connection(self.contact.host, self.contact.port)
                with contextlib.closing(self._writer):
                    self._send_fence()
                    while verdicts := await reader.read(1024):
                        self._silence, self._verdict = 0.0, verdicts[-1:]
                        if self._verdict == watchdog.KILLED:
                            return Loss.HUNG
            except ConnectionRefusedError:
                return Loss.DIED
            except ConnectionError:  # perhaps only the watchdog has died
                pass
            except OSError:
                await asyncio.sleep(TICK_SECONDS)
            await asyncio.sleep(RECONNECT_SECONDS)
