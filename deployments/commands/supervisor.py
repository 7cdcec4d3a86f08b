"""Runs a server in a child process, and sees to it that nothing is left of it, however either process ends."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def supervise(serve: Callable[[Path], int]) -> int:
    """Call `serve` with a temporary folder, and return its exit status. Call this before any thread is started.

    The first signal is a KeyboardInterrupt in `serve`, and the second kills it. The child leads a session of its own,
    which keeps the terminal's signals from Ray, and names its processes even after their parents have died.
    """
    folder = Path(tempfile.mkdtemp(prefix="kvferry-", dir="/tmp"))
    lifeline, held = os.pipe()
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGINT if len(received) == 1 else signal.SIGKILL)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # until each process has its handlers
    if (child := os.fork()) == 0:
        os.close(held)
        _run_child(serve, folder, lifeline)
    for number in SIGNALS:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    _clean_up(child, folder)
    if status < 0 and len(received) > 1:
        return 128 + received[1]
    if status < 0:
        print(f"kvferry: The server's process was ended by {signal.Signals(-status).name}.", file=sys.stderr)
    return 128 - status if status < 0 else status


def _run_child(serve: Callable[[Path], int], folder: Path, lifeline: int) -> NoReturn:
    status = 1
    try:
        os.setsid()
        if os.fork() == 0:
            _outlive_parent(folder, lifeline)
        for number in SIGNALS:
            signal.signal(number, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        status = serve(folder)
    except KeyboardInterrupt:
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # Ray's own shutdown would wait for drains, and leave HAProxy behind


def _outlive_parent(folder: Path, lifeline: int) -> NoReturn:
    """A process and not a thread, because the server's process exits as soon as it finds Ray dead."""
    try:
        os.read(lifeline, 1)  # the pipe closes when the parent dies
        _clean_up(os.getsid(0), folder)
    finally:
        os._exit(1)


def _clean_up(session: int, folder: Path) -> None:
    while members := _members(session):  # again, since one may have been starting another
        for process in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(members, timeout=0.1)
    shutil.rmtree(folder, ignore_errors=True)


def _members(session: int) -> list[psutil.Process]:
    """The session's live processes, other than this one."""
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if pid not in (0, os.getpid()) and os.getsid(pid) == session:
                process = psutil.Process(pid)
                members += [] if process.status() == psutil.STATUS_ZOMBIE else [process]
    return members
