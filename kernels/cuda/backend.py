"""The kernel contract on a GPU: cuBLAS for 16-bit matrices, and around them fused kernels or the reference's."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor, distributed
from torch.nn import functional

from kvferry.kernels import registry
from kvferry.kernels.adapters import AdapterShape, MatrixAdapters
from kvferry.kernels.contract import (
    AttentionKernel,
    Forward,
    Head,
    KVStore,
    Matrix,
    MatrixStack,
    MemoryUse,
    PackedShape,
    Placement,
    QueuedBackend,
    StateStore,
)
from kvferry.kernels.cuda.adapters import CudaAdapters
from kvferry.kernels.cuda.draw import DrawBatch, greedy_draws, sample_unfused, sorted_draws
from kvferry.kernels.cuda.graphs import DecodeGraphs, HeadGraphs, MixedGraphs, StepGraphs, buckets, mixed_buckets
from kvferry.kernels.cuda.matrices import CudaMatrix, CudaStack
from kvferry.kernels.cuda.packed import CudaPackedMatrix, CudaPackedStack
from kvferry.kernels.cuda.speedups import SpeedUps, kernels
from kvferry.kernels.cuda.staging import Staged, Stager
from kvferry.kernels.cuda.store import CudaStateStore, CudaStore, Fp8Store, Pages
from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import (
    FP8,
    Activation,
    AttentionLayer,
    Batch,
    Bounds,
    DeltaLayer,
    Draw,
    Draws,
    KVShape,
    Norm,
    Routing,
    StateShape,
)
from kvferry.kernels.packing import Packing, Use
from kvferry.kernels.reference.adapters import add_updates
from kvferry.kernels.reference.backend import ReferenceAttention, ReferenceBackend, activate
from kvferry.kernels.registry import FUSED, INVARIANT, Option


class PagedAttention(AttentionKernel):
    """What the GPU's attention kernels have in common."""

    def __init__(self, stager: Stager) -> None:
        self._stager, self.streams = stager, stager.streams
        self.speedups = SpeedUps()  # the back end replaces them with its own

    @classmethod
    def open_backend(cls, placement: Placement) -> "CudaBackend":
        return CudaBackend(placement, cls)

    def __call__(self, queries: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        assert isinstance(store, CudaStore)
        heads = queries.view(len(queries), layer.heads, store.shape.head_dim)
        return self.attend(heads, store.pages(layer.index), layer, self._stager(batch)).reshape(queries.shape)

    @abstractmethod
    def attend(self, queries: Tensor, cache: Pages, layer: AttentionLayer, step: Staged) -> Tensor:
        """[row, head, dim] in and out.

        If the step is `fixed`, a graph may be recording: only the step's sizes and device tensors may be used.
        """

    def before_replay(self, fixed: Staged, step: Staged) -> None:
        """The graph that was recorded with `fixed` is about to run `step`."""


class CudaBackend(QueuedBackend, ReferenceBackend):
    """Each speed-up is tried first, and the plain way follows it."""

    def __init__(
        self, placement: Placement, attention: Callable[[Stager], AttentionKernel], streams: Streams | None = None
    ) -> None:
        self.streams = streams or Streams(torch.device("cuda", placement.group.gpu))
        super().__init__(str(self.streams.device), placement.group)
        self._speedups = SpeedUps(placement.options, placement.strict)
        self.options, self._or_without = self._speedups.names, self._speedups.or_without
        self._staged, self._ranks = Stager(self.streams), placement.group.size
        self.attention = attention(self._staged)
        if isinstance(self.attention, PagedAttention):
            self.attention.speedups = self._speedups
        self._dtype: torch.dtype | None = None  # of the activations
        self._max_rows = 0

    def new_matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False) -> Matrix:
        self._dtype = self._dtype or dtype
        return CudaMatrix(outputs, inputs, dtype, gated, self.device)

    def new_matrix_stack(
        self, count: int, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False, bits: int | None = None
    ) -> MatrixStack:
        assert bits is None, "the platform refuses int8 and int4"
        return CudaStack(count, outputs, inputs, dtype, gated, self.device)

    def keeps_packed(self, packing: Packing, dtype: torch.dtype, use: Use) -> bool:
        """Only for our own kernels: the plain way would widen each matrix again at every step."""
        return (registry.FUSED_PACKED_EXPERTS if use == "experts" else registry.FUSED_PACKED) in self._speedups

    def new_packed_matrix(self, shape: PackedShape) -> Matrix:
        return self.new_packed_stack(1, shape).matrices[0]

    def new_packed_stack(self, count: int, shape: PackedShape) -> MatrixStack:
        self._dtype = self._dtype or shape.dtype
        fp8_products = registry.FP8_PRODUCTS in self._speedups
        return CudaPackedStack(count, shape, fp8_products, self.device)

    def new_adapters(self, matrix: Matrix, shape: AdapterShape) -> MatrixAdapters:
        return CudaAdapters(shape, matrix.dtype, self.streams)

    def new_store(self, shape: KVShape, num_blocks: int) -> KVStore:
        return (Fp8Store if shape.dtype == FP8 else CudaStore)(shape, num_blocks, self.streams)

    def new_state_store(self, shape: StateShape, num_slots: int) -> StateStore:
        return CudaStateStore(shape, num_slots, self.streams)

    def norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        if FUSED in self._speedups:
            with self._or_without(FUSED):
                return kernels().norm(x, norm, add_to)
        return super().norm(x, norm, add_to)

    def norm_add_norm(self, x: Tensor, norm: Norm, add_to: Tensor, next_norm: Norm) -> Tensor:
        if registry.FUSED_RESIDUAL in self._speedups:
            with self._or_without(registry.FUSED_RESIDUAL):
                return kernels().add_and_norm(x, norm, add_to, next_norm)
        return super().norm_add_norm(x, norm, add_to, next_norm)

    def all_reduce_norm(self, x: Tensor, add_to: Tensor, next_norm: Norm) -> Tensor:
        x = self.all_reduce(x)
        if registry.FUSED_RESIDUAL in self._speedups:
            with self._or_without(registry.FUSED_RESIDUAL):
                return kernels().add_and_norm(x, None, add_to, next_norm)
        return self.norm(add_to.add_(x), next_norm)

    def all_reduce(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        if self._ranks <= 2 or INVARIANT not in self._speedups:
            return super().all_reduce(x, add_to)
        # NCCL's order of summing depends on the tensor's size. With two ranks there is only one order.
        parts = [torch.empty_like(x) for _ in range(self._ranks)]
        distributed.all_gather(parts, x)
        total = reduce(torch.add, parts)
        return total if add_to is None else add_to.add_(total)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        activation: Activation | None = None,
        soft_cap: float | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        if not (activation or soft_cap or matrix.gated):
            return self._product(x, matrix, add_to)
        y = self._activate(self._product(x, matrix), matrix.gated, activation, soft_cap)
        return y if add_to is None else add_to.add_(y)

    def adapted_linear(
        self,
        x: Tensor,
        matrix: Matrix,
        batch: Batch,
        *,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        if not (activation or matrix.gated):
            return self._add_updates(self._product(x, matrix, add_to), x, matrix, batch)
        parts = self._add_updates(self._product(x, matrix), x, matrix, batch)
        y = self._activate(parts, matrix.gated, activation, None)
        return y if add_to is None else add_to.add_(y)

    def multiply(self, x: Tensor, by: Tensor | float, *, sigmoid: bool = False, add_to: Tensor | None = None) -> Tensor:
        if FUSED in self._speedups:
            with self._or_without(FUSED):
                return kernels().multiply(x, by, sigmoid, add_to)
        return super().multiply(x, by, sigmoid=sigmoid, add_to=add_to)

    def rotate_and_cache(self, qkv: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        assert isinstance(store, CudaStore)
        if FUSED in self._speedups:
            with self._or_without(FUSED):
                return kernels().rotate_and_cache(qkv, store, layer, self._staged(batch))
        return super().rotate_and_cache(qkv, store, layer, batch)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        up: MatrixStack,
        down: MatrixStack,
        routing: Routing,
        add_to: Tensor | None = None,
    ) -> Tensor:
        if registry.FUSED_EXPERTS in self._speedups:
            with self._or_without(registry.FUSED_EXPERTS):
                return kernels().experts(
                    x, scores, up, down, routing, add_to, self.streams, INVARIANT in self._speedups
                )
        if self._staged.current:
            self._staged.current.refuse_graph("the plain experts")
        return super().experts(x, scores, up, down, routing, add_to)

    def delta_net(self, projected: Tensor, states: StateStore, layer: DeltaLayer, batch: Batch) -> Tensor:
        # Nothing takes over from these kernels: one may have advanced the state before the next fails.
        if registry.FUSED_DELTA_NET in self._speedups:
            return kernels().delta_net(projected, states, layer, self._staged(batch))
        self._staged(batch).refuse_graph("the plain delta net")
        return super().delta_net(projected, states, layer, batch)

    def queue_draws(self, logits: Tensor, draws: Sequence[Draw], floors: Tensor | None = None) -> Tensor:
        draws = Draws.of(draws)
        if not draws.temperatures.any():
            return greedy_draws(self.streams, logits, draws)
        if registry.FUSED_TOP_P in self._speedups:
            with self._or_without(registry.FUSED_TOP_P):
                return kernels().unsorted_draws(self.streams, logits, draws, floors)
        return sorted_draws(self.streams, self._sample, logits, draws, floors)

    def compile(self, forward: Forward, max_rows: int) -> Forward:
        self._max_rows = max_rows  # for `capture`, which knows how many sequences there can be
        return forward

    def capture(self, forward: Forward, bounds: Bounds) -> Forward:
        captured = forward
        if decode := self._graphs(registry.GRAPHS, DecodeGraphs, forward, buckets(bounds.sequences), bounds):
            captured = partial(decode.run_or, captured)
        if decode and self._max_rows > 1:
            sizes = mixed_buckets(self._max_rows)
            if mixed := self._graphs(registry.MIXED_GRAPHS, MixedGraphs, forward, sizes, bounds):
                captured = partial(mixed.run_or, captured)
        return captured

    def compile_head(self, head: Head, width: int, max_rows: int) -> Head:
        if registry.HEAD_GRAPHS in self._speedups and self._dtype:
            with self._or_without(registry.HEAD_GRAPHS):
                return HeadGraphs(head, width, max_rows, self._dtype, self.streams)
        return head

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

    def _product(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        """`x @ matrix.T + bias`, with a gate's outputs first."""
        if isinstance(matrix, CudaPackedMatrix):
            if registry.FUSED_PACKED in self._speedups:
                with self._or_without(registry.FUSED_PACKED):
                    return kernels().packed_product(x, matrix, self.streams, INVARIANT in self._speedups, add_to)
            y = functional.linear(x, matrix.weight, matrix.bias)
            return y if add_to is None else add_to.add_(y)
        assert isinstance(matrix, CudaMatrix)
        if INVARIANT in self._speedups:
            return kernels().invariant_product(x, matrix, add_to)
        if add_to is not None and not matrix.biased:
            return add_to.addmm_(x, matrix.weight.T)
        y = functional.linear(x, matrix.weight, matrix.bias if matrix.biased else None)
        return y if add_to is None else add_to.add_(y)

    def _add_updates(self, product: Tensor, x: Tensor, matrix: Matrix, batch: Batch) -> Tensor:
        assert isinstance(matrix.adapters, CudaAdapters)
        if registry.FUSED_LORA in self._speedups:
            with self._or_without(registry.FUSED_LORA):
                return kernels().add_updates(product, x, matrix.adapters, self._staged(batch))
        self._staged(batch).refuse_graph("the plain LoRA")
        return add_updates(product, x, matrix.adapters, batch)

    def _activate(self, parts: Tensor, gated: bool, activation: Activation | None, soft_cap: float | None) -> Tensor:
        if FUSED in self._speedups:
            with self._or_without(FUSED):
                return kernels().activate(parts, gated, activation, soft_cap)
        return activate(parts, gated, activation, soft_cap)

    def _sample(self, logits: Tensor, batch: DrawBatch) -> Tensor:
        if FUSED in self._speedups:
            with self._or_without(FUSED):
                return kernels().sample(logits, batch)
        return sample_unfused(logits, batch)

    def _graphs(
        self, option: Option, kind: type[StepGraphs], forward: Forward, sizes: list[int], bounds: Bounds
    ) -> StepGraphs | None:
        # A graph pads its batch, so a rank without one would sum tensors of another size than the others.
        if not self._all_ranks_have(option):
            return None
        with self._or_without(option):
            assert isinstance(self.attention, PagedAttention)
            graphs = kind(forward, sizes, bounds, self._staged, self.attention.before_replay)
            graphs.capture()
        self._staged.current = None
        return graphs if self._all_ranks_have(option) else None

    def _all_ranks_have(self, option: Option) -> bool:
        return not self.all_reduce(self.upload(torch.tensor([int(option not in self._speedups)]))).item()


def with_reference(placement: Placement) -> CudaBackend:
    return CudaBackend(placement, lambda _: ReferenceAttention())
