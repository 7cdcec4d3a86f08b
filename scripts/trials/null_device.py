"""A GPU that computes nothing, so that what is left is the host's work."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from unittest import mock

import torch
from torch import Tensor

from kvferry.cluster.replica.replica import Replica
from kvferry.deployments.engine import EngineDeployment
from kvferry.engine.execution import runner
from kvferry.engine.execution.executor import Executor
from kvferry.kernels.contract import Forward, Head, QueuedBackend
from kvferry.kernels.cuda.draw import draw_batch
from kvferry.kernels.cuda.staging import Staged
from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import Batch, Bounds, Draw, Draws
from kvferry.kernels.reference.backend import ReferenceBackend

SERVED_STEP_SECONDS = 0.008


class NullDevice(ReferenceBackend, QueuedBackend):
    """It packs and uploads what the CUDA back end does, and then launches no graph and no sampling kernel."""

    def __init__(self, step_seconds: float = 0.0) -> None:
        super().__init__()
        self._streams, self._step_seconds, self._busy_until = Streams(self.device), step_seconds, 0.0

    def capture(self, forward: Forward, bounds: Bounds) -> Forward:
        def stage(batch: Batch) -> Tensor:
            self._busy_until = max(self._busy_until, time.monotonic()) + self._step_seconds
            return Staged(batch, self._streams).token_ids[:, None]

        return stage

    def compile_head(self, head: Head, width: int, max_rows: int) -> Head:
        logits = head(torch.zeros(max_rows, width))
        self._tokens = torch.randint(3, logits.shape[1], (64, max_rows), generator=torch.Generator().manual_seed(0))
        return lambda hidden: logits[: len(hidden)]

    def queue_draws(self, logits: Tensor, draws: Sequence[Draw], floors: Tensor | None = None) -> Tensor:
        draw_batch(self._streams, logits[:, 0], Draws.of(draws), floors)
        return self._tokens[draws[0].key % len(self._tokens), : len(draws)]

    def upload(self, data: Tensor) -> Tensor:
        return self._streams.upload(data)

    def download(self, data: Tensor) -> Callable[[], Tensor]:
        copy, done = self._streams.download(data), self._busy_until

        def wait() -> Tensor:
            if (seconds := done - time.monotonic()) > 0:
                time.sleep(seconds)
            return copy()

        return wait


def plugged_in(step_seconds: float = 0.0) -> AbstractContextManager[object]:
    """An engine that starts within this gets the null device."""
    return mock.patch.object(runner, "open_backend", lambda *_: NullDevice(step_seconds))


class NullReplica(Replica):
    def make_executor(self) -> Executor:
        with plugged_in(SERVED_STEP_SECONDS):
            return super().make_executor()

    def model_cores(self) -> None:
        return None  # it stands in for a GPU, whose streams are gathered for a fixed time


class NullEngine(EngineDeployment):
    replica_class = NullReplica
