"""What the request log and the journal cost together."""

from functools import partial
from statistics import median

import psutil

from kvferry.deployments.bench.command import DEFAULT_MODEL
from kvferry.deployments.bench.served import ServedTarget
from kvferry.deployments.bench.workloads import measure, select_workloads
from trials.servers import served

ROUNDS = 9


def overhead() -> None:
    """Two servers take turns, since a machine's speed drifts. CPU time shows what is smaller than that drift."""
    workloads, settings = select_workloads(["batch32"]), {"model": DEFAULT_MODEL, "engine": {"kv_cache_size": "1GiB"}}
    with served(0, **settings, request_log="none", limits={"journal_size": 0}) as bare:
        others = set(psutil.Process().children(recursive=True))
        with served(0, **settings, request_log="json") as full:
            families = others, set(psutil.Process().children(recursive=True)) - others
            resumable = partial(ServedTarget(full.url, None, None).generate, resumable=True)
            runs = [
                measure(way, workloads, ROUNDS + 1) for way in (ServedTarget(bare.url, None, None).generate, resumable)
            ]
            for run in runs:
                next(run)  # with the warm-up
            speeds: list[list[float]] = [[], []]
            cores: list[list[float]] = [[], []]
            for number in range(ROUNDS):
                for side in (0, 1) if number % 2 else (1, 0):
                    before, done = _cpu_seconds(families[side]), next(runs[side])
                    speeds[side].append(done.tokens_per_second)
                    cores[side].append((_cpu_seconds(families[side]) - before) / done.wall_s)
    ratios = sorted(logged / plain for plain, logged in zip(*speeds, strict=True))
    print(
        f"batch32, tokens/s: {median(speeds[0]):.0f} with no request log and no journal, {median(speeds[1]):.0f} with "
        f"a JSON log and every stream resumable: {median(ratios):.1%} by the median of {ROUNDS} pairs "
        f"({ratios[0]:.1%} to {ratios[-1]:.1%}).\n"
        f"Cores used by the ingress and the journal: {median(cores[0]):.3f} and {median(cores[1]):.3f}."
    )


def _cpu_seconds(processes: set[psutil.Process]) -> float:
    titles = {each: " ".join(each.cmdline()) for each in processes if each.is_running()}
    return sum(
        sum(each.cpu_times()[:2]) for each, title in titles.items() if ":Ingress" in title or ":Journal" in title
    )
