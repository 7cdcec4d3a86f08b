"""A socket between a replica and each of its ranks, for the calls that carry KV.

Ray passes large arguments and results through its object store, which is far smaller than a long context's KV.
"""

import pickle
import socket
from multiprocessing.connection import Client, Connection, Listener
from typing import Any


class RankSocket:
    """Both ends prove that they have the secret before anything is unpickled."""

    def __init__(self, connection: "Connection[Any, Any]") -> None:
        # A file, because pickle then moves an array between its memory and the socket without another copy.
        with connection, socket.socket(fileno=socket.dup(connection.fileno())) as own:
            own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._file = own.makefile("rwb")

    @classmethod
    def accept(cls, listener: Listener) -> "RankSocket":
        with listener:
            return cls(listener.accept())

    @classmethod
    def connect(cls, address: tuple[str, int], secret: bytes) -> "RankSocket":
        return cls(Client(address, authkey=secret))

    def send(self, value: object) -> None:
        pickle.dump(value, self._file, protocol=5)
        self._file.flush()

    def receive(self) -> Any:
        return pickle.load(self._file)

    def ask(self, value: object) -> Any:
        self.send(value)
        return self.receive()
