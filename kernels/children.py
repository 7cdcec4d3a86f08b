"""Runs a module of ours in a child process, with a connection to it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection
from typing import Any


class Child:
    """It ends, with any process that it has started, on `stop`, when this object is collected, or when we die."""

    def __init__(self, module: str, **options: Any) -> None:
        """`options` are Popen's. Not multiprocessing, which would run the user's script again."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # -P keeps the user's folder off the path. In a session of its own, it leaves the terminal's Ctrl-C to us.
            command = [sys.executable, "-P", "-m", module, str(theirs.fileno())]
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], start_new_session=True, **options
            )
            self.connection = Connection(ours.detach())
        self.stop = weakref.finalize(self, _stop, self.process, self.connection)


def parent_connection() -> Connection:
    """Call it in the child."""

    def exit_with_parent() -> None:
        os.read(0, 1)  # the pipe closes when the parent dies, whatever the main thread is waiting for
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    return Connection(int(sys.argv[1]))


def _stop(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    connection.close()
