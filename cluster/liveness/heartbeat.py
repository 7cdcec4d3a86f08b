"""A process's own side of being watched: it starts its watchdog, and sends it heartbeats."""

import asyncio
import contextlib
import math
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from typing import NamedTuple

from kvferry.cluster.liveness import watchdog
from kvferry.engine.errors import ConfigError

TIMEOUT_VARIABLE = "KVFERRY_HANG_TIMEOUT_S"
DEFAULT_TIMEOUT_SECONDS = 3.0


class Contact(NamedTuple):
    """How to observe a process from any node. Keep it from clients, since the secret ends the process."""

    pid: int
    host: str
    port: int
    secret: str
    actor: str = ""  # its name in Ray, if it has one
    namespace: str = ""


def hang_timeout() -> float:
    given = os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT_SECONDS
    with contextlib.suppress(ValueError):
        if float(given) >= 1:
            return float(given)
    raise ConfigError(f"{TIMEOUT_VARIABLE} is '{given}'. Set it to 1 or more seconds, or to inf to kill no process.")


class Heartbeat:
    """From its creation, the process is killed if it hangs. `name` says what the process is, in the log."""

    def __init__(self, name: str, host: str, actor: str = "", namespace: str = "") -> None:
        # This process keeps the listener open too, so a refused connection means that both are dead.
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port, secret = self._listener.getsockname()[1], secrets.token_hex(16)
        self.contact = Contact(os.getpid(), host, port, secret, actor, namespace)
        self._arguments = [name, str(os.getpid()), str(self._listener.fileno()), str(hang_timeout())]
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._gil_seconds = math.inf
        threading.Thread(target=self._run, args=[self._start_watchdog()], name="kvferry-heartbeat", daemon=True).start()

    def follow_loop(self, gil_seconds: float | None = None) -> None:
        """Beat from the running event loop, so that a block in it counts too. Loading may block, so call it after.

        A call may sleep for `gil_seconds` while it holds the GIL. By default that is as long as the loop may block.
        """
        self._gil_seconds = gil_seconds or 2 * hang_timeout()
        self._loop = asyncio.get_running_loop()

    def _start_watchdog(self) -> "subprocess.Popen[bytes]":
        # It stays in our process group, so Ctrl-Z stops both and harms neither.
        return subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, *self._arguments],
            stdin=self._reading,
            pass_fds=[self._listener.fileno()],
            env=os.environ | {"SECRET": self.contact.secret},
        )

    def _run(self, child: "subprocess.Popen[bytes]") -> None:
        while True:
            if self._loop is None or self._loop.is_closed():
                self._beat()
            else:
                self._send(watchdog.GIL_IS_FREE)
                self._loop.call_soon_threadsafe(self._beat)
            time.sleep(watchdog.BEAT_SECONDS)
            if child.poll() is not None:
                with contextlib.suppress(OSError):  # short of memory or processes, so it is tried again
                    child = self._start_watchdog()

    def _beat(self) -> None:
        self._send(threading.get_native_id())

    def _send(self, thread: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._writing, watchdog.BEAT.pack(thread, self._gil_seconds))
