"""What a tensor-parallel rank does in a process of its own, whoever started it."""

import gc
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kvferry.engine.execution.runner import Runner
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.kernels.collective import Rendezvous
from kvferry.kernels.host import numa_nodes, usable_cores


class Rank:
    def start(self, resolved: ResolvedConfig, group: Rendezvous) -> None:
        if resolved.platform.host_threads:
            threads = max(1, usable_cores() // group.local_size)
            # Before loading, so that the weights land in the node's own memory.
            if cores := cores_of_rank(numa_nodes(), group.local_rank, group.local_size):
                os.sched_setaffinity(0, cores)
                threads = min(threads, len(cores))
            settings = resolved.settings.model_copy(update={"threads": resolved.settings.threads or threads})
            resolved = replace(resolved, settings=settings)
            torch.set_num_threads(1)  # torch's idle threads would spin on the other ranks' cores
        self._runner = Runner(resolved, group)
        gc.freeze()  # for good, as `frozen_heap` does for a while: this process does nothing else

    def call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return method(self._runner, *arguments, **keywords)


def cores_of_rank(nodes: list[set[int]], local_rank: int, local_size: int) -> set[int] | None:
    """One NUMA node to a rank, or an equal share of the nodes. None where there is nothing to gain."""
    if len(nodes) < 2 or local_size < 2:
        return None
    first = local_rank * len(nodes) // local_size
    return set().union(*nodes[first : max(first + 1, (local_rank + 1) * len(nodes) // local_size)])


@contextmanager
def rendezvous(hosts: Sequence[str], gpus: Sequence[int], address: str, port: int) -> Iterator[list[Rendezvous]]:
    """Each rank's rendezvous. Start the ranks inside: then their shared memory loses its name, and dies with them."""
    folder = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    path = Path(folder) / f"kvferry-{uuid.uuid4().hex}"
    try:
        yield [
            Rendezvous(
                rank, len(hosts), hosts[:rank].count(host), hosts.count(host), gpus[rank], address, port, str(path)
            )
            for rank, host in enumerate(hosts)
        ]
    finally:
        path.unlink(missing_ok=True)
