"""Ports for servers that start a while after the choice is made."""

import contextlib
import random
import socket

# Below the ports that the system hands to other sockets meanwhile, and apart from Ray's own ranges.
PORTS = range(20_000, 30_000)
_given: set[int] = set()


def free_port() -> int:
    for port in random.SystemRandom().sample(PORTS, 1000):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            if port not in _given:
                _given.add(port)
                return port
    raise OSError(f"No port from {PORTS.start} to {PORTS.stop - 1} is free.")
