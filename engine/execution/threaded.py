"""Ranks in this process. XLA's CPU devices can sum only within a process, so several ranks on them are threads."""

from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any

from kvferry.engine.execution.executor import Executor, LocalExecutor
from kvferry.engine.execution.runner import Runner
from kvferry.engine.models.blueprint import Blueprint
from kvferry.kernels.collective import Rendezvous


def in_process(blueprint: Blueprint) -> Executor:
    return LocalExecutor(blueprint) if len(blueprint.shards) == 1 else ThreadRanks(blueprint)


class ThreadRanks(Executor):
    def __init__(self, blueprint: Blueprint) -> None:
        size = len(blueprint.shards)
        self._threads = [ThreadPoolExecutor(1, f"rank-{rank}") for rank in range(size)]  # each has its own device
        # One after the other, so that the first one's self-test serves them all.
        self.runners = [
            thread.submit(Runner, blueprint, Rendezvous(rank, size, rank, size)).result()
            for rank, thread in enumerate(self._threads)
        ]

    def call(self, method: str, *arguments: Any) -> list[Any]:
        pairs = zip(self._threads, self.runners, strict=True)
        calls: list[Future[Any]] = [thread.submit(getattr(runner, method), *arguments) for thread, runner in pairs]
        for call in wait(calls, return_when=FIRST_EXCEPTION).done:
            call.result()  # the others may be waiting for one that has failed
        return [call.result() for call in calls]

    def close(self) -> None:
        for thread, runner in zip(self._threads, self.runners, strict=True):
            runner.close()
            thread.shutdown(wait=False)
