"""How the engine reaches its ranks: in this process, in processes of its own, or as Ray actors."""

from abc import ABC, abstractmethod
from typing import Any

from kvferry.engine.execution.runner import Runner
from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.plan import Outcome, Plan


class Executor(ABC):
    @abstractmethod
    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Call a `Runner` method on every rank at once, and return the results in order of rank."""

    @abstractmethod
    def close(self) -> None: ...

    def check_health(self) -> None:  # noqa: B027 - a rank in this process can't die alone
        """Raise `EngineFailure` if a rank is gone. It may be called while a step runs."""

    def run(self, plan: Plan) -> Outcome:
        outcome: Outcome = self.call("run", plan)[0]
        return outcome

    def advance(self, plan: Plan | None) -> Outcome | None:
        """Start this plan, then wait for the one that was started before it. Only if the ranks overlap steps."""
        outcome: Outcome | None = self.call("advance", plan)[0]
        return outcome


class LocalExecutor(Executor):
    def __init__(self, blueprint: Blueprint) -> None:
        self.runner = Runner(blueprint)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return [getattr(self.runner, method)(*arguments)]

    def close(self) -> None:
        self.runner.close()
