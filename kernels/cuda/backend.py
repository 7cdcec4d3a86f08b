"""The kernel contract on a GPU: cuBLAS for the matrices, and around them fused kernels or the reference's."""

import contextlib
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from kvferry.kernels.contract import AttentionKernel, Forward, KVStore, Matrix, MemoryUse, Placement, QueuedBackend
from kvferry.kernels.cuda.draw import DrawBatch, queue_draws, sample_unfused
from kvferry.kernels.cuda.graphs import DecodeGraphs
from kvferry.kernels.cuda.staging import Staged, Stager
from kvferry.kernels.cuda.store import CudaStore
from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import Activation, AttentionLayer, Batch, Bounds, Draw, KVShape, Norm
from kvferry.kernels.reference.backend import DenseMatrix, ReferenceAttention, ReferenceBackend, activate
from kvferry.kernels.registry import FUSED, GRAPHS
from kvferry.kernels.selftest.process import one_line

if TYPE_CHECKING:
    from kvferry.kernels.cuda.fused.launch import Fused

logger = logging.getLogger(__name__)


class PagedAttention(AttentionKernel):
    """What the GPU's attention kernels have in common."""

    def __init__(self, stager: Stager) -> None:
        self._stager, self.streams = stager, stager.streams

    @classmethod
    def open_backend(cls, placement: Placement) -> "CudaBackend":
        return CudaBackend(placement, cls)

    def __call__(self, queries: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        assert isinstance(store, CudaStore)
        heads = queries.view(len(queries), layer.heads, store.shape.head_dim)
        return self.attend(heads, *store.pages(layer.index), layer, self._stager(batch)).reshape(queries.shape)

    @abstractmethod
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layer: AttentionLayer, step: Staged) -> Tensor:
        """[row, head, dim] in and out, over [page, token, kv_head, dim].

        If the step is `fixed`, a graph may be recording: only the step's sizes and device tensors may be used.
        """

    def before_replay(self, fixed: Staged, step: Staged) -> None:
        """The graph that was recorded with `fixed` is about to run `step`."""


class CudaMatrix(DenseMatrix):
    biased = False

    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        super().fill_bias(first, values, part)
        self.biased = True


class CudaBackend(QueuedBackend, ReferenceBackend):
    def __init__(
        self, placement: Placement, attention: Callable[[Stager], AttentionKernel], streams: Streams | None = None
    ) -> None:
        self.streams = streams or Streams(torch.device("cuda", placement.group.gpu))
        super().__init__(str(self.streams.device), placement.group)
        self._staged = Stager(self.streams)
        self.attention = attention(self._staged)
        self.options, self._strict = set(placement.options), placement.strict
        self._fused: Fused | None = None
        if FUSED.name in self.options:
            with self._or_without(FUSED.name):
                from kvferry.kernels.cuda.fused import launch  # loads Triton

                self._fused = launch.Fused()

    def new_matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False) -> Matrix:
        return CudaMatrix(outputs, inputs, dtype, gated, self.device)

    def new_store(self, shape: KVShape, num_blocks: int) -> KVStore:
        return CudaStore(shape, num_blocks, self.streams)

    def norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        if self._fused:
            with self._or_without(FUSED.name):
                return self._fused.norm(x, norm, add_to)
        return super().norm(x, norm, add_to)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        activation: Activation | None = None,
        soft_cap: float | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(matrix, CudaMatrix)
        bare = not (activation or soft_cap or matrix.gated)
        if bare and add_to is not None and not matrix.biased:
            return add_to.addmm_(x, matrix.weight.T)
        y = functional.linear(x, matrix.weight, matrix.bias if matrix.biased else None)
        if not bare:
            y = self._activate(y, matrix.gated, activation, soft_cap)
        return y if add_to is None else add_to.add_(y)

    def rotate_and_cache(self, qkv: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        assert isinstance(store, CudaStore)
        if self._fused:
            with self._or_without(FUSED.name):
                return self._fused.rotate_and_cache(qkv, store, layer, self._staged(batch))
        return super().rotate_and_cache(qkv, store, layer, batch)

    def queue_draws(self, logits: Tensor, draws: Sequence[Draw], floors: Tensor | None = None) -> Tensor:
        return queue_draws(self.streams, self._sample, logits, draws, floors)

    def capture(self, forward: Forward, bounds: Bounds) -> Forward:
        # A graph pads its batch, so a rank without one would sum tensors of another size than the others.
        if self._all_ranks_have(GRAPHS.name):
            with self._or_without(GRAPHS.name):
                assert isinstance(self.attention, PagedAttention)
                graphs = DecodeGraphs(forward, bounds, self._staged, self.attention.before_replay)
                graphs.capture()
            self._staged.current = None
            if self._all_ranks_have(GRAPHS.name):
                return graphs
        return forward

    def enter_thread(self) -> None:
        self.streams.enter_thread()

    def upload(self, data: Tensor) -> Tensor:
        return self.streams.upload(data)

    def download(self, data: Tensor) -> Callable[[], Tensor]:
        return self.streams.download(data)

    def memory_use(self) -> MemoryUse | None:
        return self.streams.memory_use()

    def release_memory(self) -> None:
        self.streams.release_memory()

    def _token_ids(self, batch: Batch) -> Tensor:
        return self._staged(batch).token_ids

    def _positions(self, batch: Batch) -> Tensor:
        return self._staged(batch).positions

    def _slots(self, batch: Batch, group: int, block_size: int) -> Tensor:
        return self._staged(batch).slots(group, block_size)

    def _activate(self, parts: Tensor, gated: bool, activation: Activation | None, soft_cap: float | None) -> Tensor:
        if self._fused:
            with self._or_without(FUSED.name):
                return self._fused.activate(parts, gated, activation, soft_cap)
        return activate(parts, gated, activation, soft_cap)

    def _sample(self, logits: Tensor, batch: DrawBatch) -> Tensor:
        if self._fused:
            with self._or_without(FUSED.name):
                return self._fused.sample(logits, batch)
        return sample_unfused(logits, batch)

    def _all_ranks_have(self, option: str) -> bool:
        return not self.all_reduce(self.upload(torch.tensor([int(option not in self.options)]))).item()

    @contextlib.contextmanager
    def _or_without(self, option: str) -> Iterator[None]:
        """A kernel that fails to compile or launch has written nothing, so the plain way can take over."""
        try:
            yield
        except Exception as error:
            if self._strict or (option == FUSED.name and isinstance(error, torch.OutOfMemoryError)):
                raise
            self.options.discard(option)
            self._fused = self._fused if FUSED.name in self.options else None
            logger.warning("The speed-up '%s' has failed: %s. Going on without it.", option, one_line(repr(error)))


def with_reference(placement: Placement) -> CudaBackend:
    return CudaBackend(placement, lambda _: ReferenceAttention())
