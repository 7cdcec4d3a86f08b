"""What the GPU's attention kernels have in common."""

from abc import abstractmethod

from torch import Tensor

from kvferry.kernels.contract import AttentionKernel, KVStore
from kvferry.kernels.cuda.staging import Staged, Stager
from kvferry.kernels.cuda.store import CudaStore
from kvferry.kernels.operands import AttentionLayer, Batch


class PagedAttention(AttentionKernel):
    def __init__(self, stager: Stager) -> None:
        self._stager, self.streams = stager, stager.streams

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
