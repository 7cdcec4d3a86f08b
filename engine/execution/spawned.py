"""Tensor-parallel ranks as child processes, for `LLM`."""

import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from kvferry.engine.errors import ConfigError, EngineFailure
from kvferry.engine.execution.executor import Executor, P, RunnerMethod, T
from kvferry.engine.execution.ranks import Rank, rendezvous
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.ports import free_port
from kvferry.kernels.children import Child
from kvferry.kernels.platform import DeviceMissing

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]  # a method of `Rank`, with its arguments


class SpawnedRanks(Executor):
    def __init__(self, resolved: ResolvedConfig) -> None:
        size = len(resolved.shards)
        try:
            resolved.platform.require(size, size)
        except DeviceMissing as error:
            raise ConfigError(str(error)) from None
        self.children = [Child(_serve) for _ in range(size)]
        with rendezvous(["local"] * size, list(range(size)), "127.0.0.1", free_port()) as groups:
            self._call_each([(Rank.start, (resolved, group), {}) for group in groups])

    def call(self, method: RunnerMethod[P, T], *arguments: P.args, **keywords: P.kwargs) -> list[T]:
        return self._call_each([(Rank.call, (method, *arguments), keywords)] * len(self.children))

    def close(self) -> None:
        for child in self.children:
            child.stop()

    def _call_each(self, calls: Sequence[Call]) -> list[Any]:
        if not self.children[0].stop.alive:
            raise EngineFailure("The ranks have been stopped, by an error or an interrupt. Create a new LLM.")
        connections = [child.connection for child in self.children]
        results: dict[Any, Any] = {}
        try:
            for connection, call in zip(connections, calls, strict=True):
                connection.send(call)
            while len(results) < len(calls):
                for ready in wait([connection for connection in connections if connection not in results]):
                    assert isinstance(ready, Connection)
                    results[ready] = ready.recv()
                    if isinstance(results[ready], Exception):
                        raise results[ready]
        except BaseException as error:
            self.close()  # the others may be waiting for the one that failed
            if isinstance(error, EOFError | ConnectionError):
                raise EngineFailure("A tensor-parallel rank has died. Create a new LLM.") from None
            raise
        return [results[connection] for connection in connections]


def _serve(connection: Connection) -> None:
    rank = Rank()
    while True:
        method, arguments, keywords = connection.recv()
        try:
            connection.send(method(rank, *arguments, **keywords))
        except ConfigError as error:
            connection.send(error)
        except Exception:
            connection.send(EngineFailure(f"A tensor-parallel rank failed:\n{traceback.format_exc()}"))
