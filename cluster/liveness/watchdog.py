"""Run as a program: watches its parent process, and kills it if it hangs.

A late heartbeat proves nothing, since load or a call that holds the GIL delays it too. So while none comes, the
watchdog samples the states of the parent's threads. A starved thread is runnable and a swapped one waits for the disk,
so load can only make the parent look busier. It counts samples and not seconds, so a stall of its own is no evidence.

Every process of a server has one, so it imports only the standard library.
"""

import contextlib
import hmac
import math
import os
import selectors
import signal
import socket
import struct
import sys
import time
from typing import Literal

Activity = Literal["busy", "asleep", "stopped"]

BEAT_SECONDS = 0.5
SAMPLE_SECONDS = 0.25
# A heartbeat: the id of the thread that sends it, and the seconds for which a call may sleep while it holds the GIL.
BEAT = struct.Struct("If")
GIL_IS_FREE = 0  # in place of an id. It says no more than that, so it ends no silence
# What a sample adds to the evidence of a hang. A process that sleeps may be waiting for another, so it gets longer.
WEIGHTS: dict[Activity, float] = {"busy": -0.5, "asleep": 0.5, "stopped": 1}
SPIN_TIMEOUTS = 10  # of CPU time that an event loop may spend on one callback

# What observers are sent, twice a second.
WELL, SUSPECT, KILLED = b".", b"?", b"!"


def _stat(pid: int, thread: int | str) -> list[str]:
    """The fields from the thread's state on. A thread that has ended has none."""
    try:
        with open(f"/proc/{pid}/task/{thread}/stat", errors="replace") as file:
            return file.read().rpartition(")")[2].split()
    except OSError:
        return []


def activity(pid: int) -> Activity:
    states = {state for thread in os.listdir(f"/proc/{pid}/task") for state in _stat(pid, thread)[:1]}
    if "R" in states or {"D", "S"} <= states:  # a frozen cgroup shows D too, but for every thread
        return "busy"
    return "asleep" if "S" in states else "stopped"


def _cpu_seconds(pid: int, thread: int) -> float:
    return sum(map(int, _stat(pid, thread)[11:13])) / os.sysconf("SC_CLK_TCK")


class Silence:
    """The evidence that has gathered since a process's last heartbeat."""

    def __init__(self, pid: int, thread: int, timeout: float, gil_seconds: float = math.inf) -> None:
        self._pid, self._thread, self._timeout, self._gil_seconds = pid, thread, timeout, gil_seconds
        self._evidence = 0.0
        self._gil_held = 0.0  # seconds for which no Python has run, and no thread has worked
        self._free_samples = 0  # for which the GIL still counts as free
        self._first_cpu: float | None = None

    @property
    def is_suspect(self) -> bool:
        return self._evidence >= self._timeout / 2

    def gil_is_free(self) -> None:
        self._gil_held, self._free_samples = 0.0, round(BEAT_SECONDS / SAMPLE_SECONDS) + 1

    def sample(self) -> str | None:
        """How the process has hung, once that is certain."""
        seen, cpu = activity(self._pid), _cpu_seconds(self._pid, self._thread)
        self._gil_held = max(0.0, self._gil_held + (SAMPLE_SECONDS if seen == "asleep" else -SAMPLE_SECONDS))
        # A call that sleeps with the GIL may be waiting for a device. It has a limit of its own.
        if seen != "asleep" or self._free_samples > 0:
            self._evidence = max(0.0, self._evidence + WEIGHTS[seen] * SAMPLE_SECONDS)
        self._free_samples -= 1
        self._first_cpu = cpu if self._first_cpu is None else self._first_cpu
        if self._evidence >= self._timeout:
            return "it is stopped" if seen == "stopped" else "its event loop is blocked, and none of its threads works"
        if self._gil_held >= self._gil_seconds:
            return "a call is blocked while it holds the GIL"
        if cpu - self._first_cpu >= SPIN_TIMEOUTS * self._timeout:
            return "its event loop is spinning"
        return None


class Observers:
    """Anyone may connect and be told how the process is. One who sends the secret has it killed."""

    def __init__(self, listener: socket.socket, secret: bytes, selector: selectors.BaseSelector) -> None:
        self._listener, self._secret, self._selector = listener, secret, selector
        self._connections: set[socket.socket] = set()
        listener.setblocking(False)
        selector.register(listener, selectors.EVENT_READ)

    def tell(self, verdict: bytes) -> None:
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.send(verdict)

    def read(self, ready: socket.socket) -> bool:
        """Whether an observer has given the process up."""
        if ready is self._listener:
            with contextlib.suppress(OSError):
                connection, _ = ready.accept()
                connection.setblocking(False)
                self._connections.add(connection)
                self._selector.register(connection, selectors.EVENT_READ)
            return False
        with contextlib.suppress(OSError):
            if hmac.compare_digest(ready.recv(len(self._secret)), self._secret):
                return True
        self._connections.remove(ready)
        self._selector.unregister(ready)
        ready.close()
        return False


def _wait_for_hang(parent: int, timeout: float, observers: Observers, selector: selectors.BaseSelector) -> str | None:
    """None if the parent ends by itself. Its heartbeats come on standard input."""
    selector.register(0, selectors.EVENT_READ)
    silence, due = Silence(parent, parent, timeout), time.monotonic() + SAMPLE_SECONDS
    while os.getppid() == parent:
        for key, _ in selector.select(due - time.monotonic()):
            if isinstance(key.fileobj, socket.socket):
                if observers.read(key.fileobj):
                    return "it was given up while its node was silent"
                continue
            if not (beats := os.read(0, 1024 * BEAT.size)):
                return None
            silence.gil_is_free()
            for thread, gil_seconds in BEAT.iter_unpack(beats):
                if thread != GIL_IS_FREE:
                    silence = Silence(parent, thread, timeout, gil_seconds)
                    due = time.monotonic() + BEAT_SECONDS + SAMPLE_SECONDS
                    observers.tell(WELL)
        if time.monotonic() >= due:
            if cause := silence.sample():
                return cause
            due = time.monotonic() + SAMPLE_SECONDS
            observers.tell(SUSPECT if silence.is_suspect else WELL)
    return None


def main(name: str, parent: int, listener: int, timeout: float) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # it ends when its parent does
        signal.signal(number, signal.SIG_IGN)
    selector = selectors.DefaultSelector()
    observers = Observers(socket.socket(fileno=listener), os.environb[b"SECRET"], selector)
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the parent has just ended
        if (cause := _wait_for_hang(parent, timeout, observers, selector)) and os.getppid() == parent:
            observers.tell(KILLED)
            try:  # first, because Ray ends a dead worker's children
                now = time.strftime("%Y-%m-%d %H:%M:%S")
                print(f"ERROR {now} Killing {name} (pid {parent}): {cause}.", file=sys.stderr, flush=True)
            finally:
                os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
