"""How the engine reaches its ranks: in this process, in processes of its own, or as Ray actors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Concatenate, ParamSpec, TypeVar

from kvferry.engine.execution.runner import Runner
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.plan import Draft, DraftPass, Outcome, Plan, SamplingMetadata
from kvferry.kernels.collective import Rendezvous

P = ParamSpec("P")
T = TypeVar("T")
RunnerMethod = Callable[Concatenate[Runner, P], T]


class Executor(ABC):
    @abstractmethod
    def call(self, method: RunnerMethod[P, T], *arguments: P.args, **keywords: P.kwargs) -> list[T]:
        """Call a `Runner` method on every rank at once, and return the results in order of rank."""

    @abstractmethod
    def close(self) -> None: ...

    def run(self, plan: Plan) -> Outcome:
        return self.call(Runner.run, plan)[0]

    def advance(self, plan: Plan | None) -> Outcome | None:
        """Start this plan, then wait for the one that was started before it. Only if the ranks overlap steps."""
        return self.call(Runner.advance, plan)[0]

    def draft(self, work: DraftPass) -> list[Draft]:
        return self.call(Runner.draft, work)[0]

    def sample_held(self, samplings: list[SamplingMetadata]) -> None:
        self.call(Runner.sample_held, samplings)


class LocalExecutor(Executor):
    def __init__(self, resolved: ResolvedConfig) -> None:
        self.runner = Runner(resolved)

    def call(self, method: RunnerMethod[P, T], *arguments: P.args, **keywords: P.kwargs) -> list[T]:
        return [method(self.runner, *arguments, **keywords)]

    def close(self) -> None:
        self.runner.close()


class ThreadRanks(Executor):
    """XLA's CPU devices can sum only within a process, so several ranks on them are threads."""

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


def in_process(resolved: ResolvedConfig) -> Executor:
    return LocalExecutor(resolved) if len(resolved.shards) == 1 else ThreadRanks(resolved)
