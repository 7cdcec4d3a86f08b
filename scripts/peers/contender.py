"""What the comparison asks of each engine."""

from collections.abc import Callable
from dataclasses import dataclass

from kvferry.deployments.bench.report import Figures
from kvferry.deployments.bench.workloads import Workload


@dataclass(frozen=True)
class Contender:
    """An engine that is built and ready to run."""

    label: str  # with its version and precision
    # Starts the engine, warms it up, times one round of each workload, and leaves no process behind.
    run_round: Callable[[list[Workload]], dict[str, Figures]]
    # Continues a text prompt. Peers have it, to show that their copy of the model is sound.
    complete: Callable[[str], str] | None = None
