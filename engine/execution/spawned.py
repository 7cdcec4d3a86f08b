"""Tensor-parallel ranks as child processes, for `LLM`. Run as a module, this is the child."""

import os
import subprocess
import threading
import traceback
import weakref
from multiprocessing.connection import Connection, wait
from typing import Any

from kvferry.engine.errors import ConfigError, EngineFailure
from kvferry.engine.execution.executor import Executor
from kvferry.engine.execution.ranks import Rank, meeting
from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.ports import free_port
from kvferry.kernels.children import parent_connection, start_child
from kvferry.kernels.devices import DeviceMissing, require_gpus, require_neuron_cores


class SpawnedRanks(Executor):
    def __init__(self, blueprint: Blueprint) -> None:
        size = len(blueprint.shards)
        try:
            require_gpus(size if blueprint.device == "cuda" else 0)
            if blueprint.device == "neuron":
                require_neuron_cores(size)
        except DeviceMissing as error:
            raise ConfigError(str(error)) from None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._stop = weakref.finalize(self, _stop, self._processes)
        for _ in range(size):
            process, connection = start_child(__name__, stdin=subprocess.PIPE)
            self._processes.append(process)
            self._connections.append(connection)
        with meeting(["local"] * size, list(range(size)), "127.0.0.1", free_port()) as groups:
            self._call_each([("start", (blueprint, group)) for group in groups])

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return self._call_each([("call", (method, *arguments))] * len(self._connections))

    def close(self) -> None:
        self._stop()

    def _call_each(self, messages: list[tuple[str, tuple[Any, ...]]]) -> list[Any]:
        if not self._stop.alive:
            raise EngineFailure("The ranks have been stopped, by an error or an interrupt. Create a new LLM.")
        results: dict[Any, Any] = {}
        try:
            for connection, message in zip(self._connections, messages, strict=True):
                connection.send(message)
            while len(results) < len(messages):
                for ready in wait([connection for connection in self._connections if connection not in results]):
                    assert isinstance(ready, Connection)
                    results[ready] = ready.recv()
                    if isinstance(results[ready], Exception):
                        raise results[ready]
        except BaseException as error:
            self.close()  # the others may be waiting for the one that failed
            if isinstance(error, EOFError | ConnectionError):
                raise EngineFailure("A tensor-parallel rank has died. Create a new LLM.") from None
            raise
        return [results[connection] for connection in self._connections]


def _stop(processes: list["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.kill()
        process.communicate()


def _serve(connection: Connection) -> None:
    def exit_with_parent() -> None:
        os.read(0, 1)  # its pipe closes when it dies, even while this rank waits inside a step
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    rank = Rank()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(getattr(rank, method)(*arguments))
        except ConfigError as error:
            connection.send(error)
        except Exception:
            connection.send(EngineFailure(f"A tensor-parallel rank failed:\n{traceback.format_exc()}"))


if __name__ == "__main__":
    _serve(parent_connection())
