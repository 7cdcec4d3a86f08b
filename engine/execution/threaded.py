"""Ranks in this process. XLA's CPU devices can sum only within a process, so several ranks on them are threads."""

from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from kvferry.engine.execution.executor import Executor, LocalExecutor, P, RunnerMethod, T
from kvferry.engine.execution.runner import Runner
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.kernels.collective import Rendezvous


def in_process(resolved: ResolvedConfig) -> Executor:
    return LocalExecutor(resolved) if len(resolved.shards) == 1 else ThreadRanks(resolved)


class ThreadRanks(Executor):
    def __init__(self, resolved: ResolvedConfig) -> None:
        size = len(resolved.shards)
        self._threads = [ThreadPoolExecutor(1, f"rank-{rank}") for rank in range(size)]  # each has its own device
        # One after the other, so that the first one's self-test serves them all.
        self.runners = [
            thread.submit(Runner, resolved, Rendezvous(rank, size, rank, size)).result()
            for rank, thread in enumerate(self._threads)
        ]

    def call(self, method: RunnerMethod[P, T], *arguments: P.args, **keywords: P.kwargs) -> list[T]:
        pairs = zip(self._threads, self.runners, strict=True)
        calls = [thread.submit(method, runner, *arguments, **keywords) for thread, runner in pairs]
        for call in wait(calls, return_when=FIRST_EXCEPTION).done:
            call.result()  # the others may be waiting for one that has failed
        return [call.result() for call in calls]

    def close(self) -> None:
        for thread, runner in zip(self._threads, self.runners, strict=True):
            runner.close()
            thread.shutdown(wait=False)
