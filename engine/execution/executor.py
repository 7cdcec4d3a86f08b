"""How the engine reaches its ranks: in this process, in processes of its own, or as Ray actors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from kvferry.engine.execution.runner import Runner
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.plan import Outcome, Plan

P = ParamSpec("P")
T = TypeVar("T")
RunnerMethod = Callable[Concatenate[Runner, P], T]


class Executor(ABC):
    @abstractmethod
    def call(self, method: RunnerMethod[P, T], *arguments: P.args, **keywords: P.kwargs) -> list[T]:
        """Call a `Runner` method on every rank at once, and return the results in order of rank."""

    @abstractmethod
    def close(self) -> None: ...

    def check_health(self) -> None:  # noqa: B027 - a rank in this process can't die alone
        """Raise `EngineFailure` if a rank is gone. It may be called while a step runs."""

    def run(self, plan: Plan) -> Outcome:
        return self.call(Runner.run, plan)[0]

    def advance(self, plan: Plan | None) -> Outcome | None:
        """Start this plan, then wait for the one that was started before it. Only if the ranks overlap steps."""
        return self.call(Runner.advance, plan)[0]


class LocalExecutor(Executor):
    def __init__(self, resolved: ResolvedConfig) -> None:
        self.runner = Runner(resolved)

    def call(self, method: RunnerMethod[P, T], *arguments: P.args, **keywords: P.kwargs) -> list[T]:
        return [method(self.runner, *arguments, **keywords)]

    def close(self) -> None:
        self.runner.close()
