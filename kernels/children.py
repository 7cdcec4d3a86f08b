"""Runs a module of ours in a child process, with a connection to it."""

import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any


def start_child(module: str, **options: Any) -> tuple["subprocess.Popen[bytes]", Connection]:
    """`options` are Popen's. The child leads a session, so the terminal's Ctrl-C is left to this process.

    Not multiprocessing, which would run the user's script again. -P keeps their folder off the path.
    """
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = [sys.executable, "-P", "-m", module, str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True, **options)
        return process, Connection(ours.detach())


def parent_connection() -> Connection:
    """In the child."""
    return Connection(int(sys.argv[1]))
