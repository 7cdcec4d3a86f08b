"""Runs a function of ours in a child process, with a connection to it. Run as a module, this is the child."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class Child:
    """It ends, with any process that it has started, on `stop`, when this object is collected, or when we die."""

    def __init__(self, main: Callable[[Connection], None], **options: Any) -> None:
        """`options` are Popen's. Not multiprocessing, which would run the user's script again."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # -P keeps the user's folder off the path. In a session of its own, it leaves the terminal's Ctrl-C to us.
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True, **options
            )
            self.connection = Connection(ours.detach())
        self.stop = weakref.finalize(self, _stop, self.process, self.connection)
        self.connection.send(main)


def _exit_with_parent() -> None:
    os.read(0, 1)  # the pipe closes when the parent dies, whatever the main thread is waiting for
    os.killpg(0, signal.SIGKILL)


def _stop(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    connection.close()


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with Connection(int(sys.argv[1])) as parent, contextlib.suppress(EOFError, ConnectionError):  # it has gone
        parent.recv()(parent)
