"""One end of the TCP connection between an ingress and the journal.

It isn't a Ray call, which would cost a millisecond or two and be lost with a killed ingress. What has been written
to a socket is delivered although its process dies, so the journal has every token that a client has seen.
"""

import asyncio
import hmac
import pickle
from collections.abc import Callable
from typing import Any, cast

BEAT_SECONDS = 0.5
SILENT_BEATS = 8  # counted, not timed: after a pause of our own, the other end is not to blame
LENGTH_BYTES = 8


class Connection(asyncio.Protocol):
    """The ingress sends a secret as its `greeting`. The journal unpickles nothing until that is as `expected`."""

    def __init__(self, receive: Callable[[Any], None], greeting: bytes = b"", expected: bytes = b"") -> None:
        self._receive, self._greeting, self._expected = receive, greeting, expected
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._unread, self._unsent = bytearray(), list[Any]()
        self._silent_beats = 0

    def send(self, message: Any) -> None:
        """The messages of one turn of the event loop go in one write, before any task that is woken after this call."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(self._greeting)
        self._timer = self._loop.call_later(BEAT_SECONDS, self._beat)

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        if not self.closed.done():
            self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if self._expected:
            if len(self._unread) < len(self._expected):
                return
            if not hmac.compare_digest(self._take(len(self._expected)), self._expected):
                return self.close()
            self._expected = b""
            self.greeted()
        self._silent_beats = 0
        while len(self._unread) >= (size := LENGTH_BYTES + int.from_bytes(self._unread[:LENGTH_BYTES])):
            for message in pickle.loads(self._take(size)[LENGTH_BYTES:]):
                self._receive(message)

    def greeted(self) -> None:
        """The other end has shown that it knows the secret."""

    def _take(self, count: int) -> bytearray:
        taken = self._unread[:count]
        del self._unread[:count]
        return taken

    def _flush(self) -> None:
        messages, self._unsent = self._unsent, []
        if not self._transport.is_closing():
            frame = pickle.dumps(messages)
            self._transport.write(len(frame).to_bytes(LENGTH_BYTES) + frame)

    def _beat(self) -> None:
        """Closing a silent connection also bounds what piles up unsent."""
        self._silent_beats += 1
        if self._silent_beats > SILENT_BEATS:
            return self.close()
        self._flush()
        self._timer = self._loop.call_later(BEAT_SECONDS, self._beat)
