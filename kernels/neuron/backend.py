"""The reference's operations on XLA tensors, with the step and the head compiled for each bucket."""

import logging
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch_xla.core import xla_model
from tqdm import tqdm

from kvferry.kernels.collective import Rendezvous
from kvferry.kernels.contract import Forward, Head, KVStore, Matrix, MatrixStack, StaticBackend
from kvferry.kernels.neuron.attention import PaddedBatch, XlaAttention
from kvferry.kernels.neuron.buckets import Buckets, Shape, fit, ladder
from kvferry.kernels.neuron.experts import XlaStack, experts
from kvferry.kernels.neuron.program import Program
from kvferry.kernels.neuron.store import XlaStore
from kvferry.kernels.operands import Batch, Bounds, Draw, KVShape, Routing
from kvferry.kernels.reference.backend import DenseMatrix, ReferenceBackend

logger = logging.getLogger(__name__)


class XlaMatrix(DenseMatrix):
    """Filled on the host, since a write to a slice would be a compile, and uploaded as soon as it is whole."""

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, device: torch.device) -> None:
        super().__init__(outputs, inputs, dtype, gated, torch.device("cpu"))
        self._device, self._missing = device, len(self.weight)
        self._host_bias, self.bias = self.bias, self.bias.to(device)

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        super().fill(first, rows, part)
        self._missing -= len(rows)
        if not self._missing:
            self.weight = self.weight.to(self._device)

    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        self._host_bias.narrow(0, part * self.outputs + first, len(values)).copy_(values)
        self.bias = self._host_bias.to(self._device)


class XlaBackend(ReferenceBackend, StaticBackend):
    def __init__(self, device: torch.device, group: Rendezvous) -> None:
        super().__init__()
        self.device, self._group = device, group
        self.attention = XlaAttention()
        self._stores: weakref.WeakSet[XlaStore] = weakref.WeakSet()

    def new_matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False) -> Matrix:
        return XlaMatrix(outputs, inputs, dtype, gated, self.device)

    def new_matrix_stack(
        self, count: int, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False, bits: int | None = None
    ) -> MatrixStack:
        return XlaStack(count, outputs, inputs, dtype, gated, self.device)

    def new_store(self, shape: KVShape, num_blocks: int) -> KVStore:
        store = XlaStore(shape, num_blocks, self.device)
        self._stores.add(store)
        return store

    def embed(self, table: Matrix, batch: Batch, *, offset: int = 0, **how: Any) -> Tensor:
        """As data: torch-xla would write an offset of 0 into the graph, and rank 0's would differ from the others'."""
        as_data: Any = torch.tensor([offset], dtype=torch.int32).to(self.device)
        return super().embed(table, batch, offset=as_data, **how)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        up: MatrixStack,
        down: MatrixStack,
        routing: Routing,
        add_to: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(up, XlaStack) and isinstance(down, XlaStack)
        y = experts(x, scores, up, down, routing)
        return y if add_to is None else add_to.add_(y)

    def all_reduce(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        if self._group.size > 1:
            x = xla_model.all_reduce(xla_model.REDUCE_SUM, x, pin_layout=False)
        return super().all_reduce(x, add_to)

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return super().draw(logits.cpu(), draws)

    def compile(self, forward: Forward, max_rows: int) -> Forward:
        """Each shape is compiled when it is first met."""

        @cache
        def steps(bounds: Bounds) -> _Steps:
            return _Steps(forward, self.device, list(self._stores), max_rows, bounds)

        return lambda batch: steps(Bounds(*batch.tables.shape))(batch)

    def compile_ahead(
        self, forward: Forward, head: Head, max_rows: int, head_rows: int, bounds: Bounds
    ) -> tuple[Forward, Head]:
        steps, rungs = _Steps(forward, self.device, list(self._stores), max_rows, bounds), ladder(1, head_rows)

        @cache
        def head_program(rows: int) -> Program:
            return Program(lambda hidden: [head(hidden)], [steps.blank_result(rows)], self.device)

        def padded_head(hidden: Tensor) -> Tensor:
            rows = fit(rungs, len(hidden))
            padded = torch.nn.functional.pad(hidden, (0, 0, 0, rows - len(hidden)))
            return head_program(rows)(padded)[0][: len(hidden)]

        jobs: list[Callable[[], object]] = [partial(steps.program, shape) for shape in steps.buckets.shapes()]
        jobs += [partial(head_program, rows) for rows in rungs]
        jobs += [job for store in self._stores for job in store.compile_jobs()]
        start = time.monotonic()
        for job in tqdm(jobs, "Compiling", unit="graph", disable=self._group.rank > 0):
            job()
        logger.info("%d graphs are ready after %.0f s.", len(jobs), time.monotonic() - start)
        return steps, padded_head

    def _token_ids(self, batch: Batch) -> Tensor:
        return batch.device_token_ids if isinstance(batch, PaddedBatch) else super()._token_ids(batch)

    def _positions(self, batch: Batch) -> Tensor:
        return batch.device_positions if isinstance(batch, PaddedBatch) else super()._positions(batch)

    def _slots(self, batch: Batch, group: int, block_size: int) -> Tensor:
        if isinstance(batch, PaddedBatch):
            return batch.device_slots[group]
        return super()._slots(batch, group, block_size)


class _Steps:
    """A `Forward` that runs a batch as padded passes. Its result is on the host."""

    def __init__(
        self, forward: Forward, device: torch.device, stores: list[XlaStore], max_rows: int, bounds: Bounds
    ) -> None:
        self._forward, self._device, self._pages = forward, device, [store.pages for store in stores]
        self.buckets = Buckets(max_rows, bounds, stores[0].shape.block_size)
        self._programs: dict[Shape, Program] = {}

    def __call__(self, batch: Batch) -> Tensor:
        parts = [
            (rows, self.program(shape)(torch.from_numpy(numbers))[0])
            for shape, rows, numbers in self.buckets.passes(batch)
        ]
        result = self.blank_result(batch.rows)
        for rows, hidden in parts:
            result[rows] = hidden[: len(rows)]
        return result

    def blank_result(self, rows: int) -> Tensor:
        """Known once a shape has been traced."""
        return torch.empty(rows, self._width, dtype=self._dtype)

    def program(self, shape: Shape) -> Program:
        def step(numbers: Tensor) -> list[Tensor]:
            hidden = self._forward(PaddedBatch.of(numbers, shape, self.buckets))
            self._width, self._dtype = hidden.shape[1], hidden.dtype
            return [hidden]

        if shape not in self._programs:
            example = torch.empty(sum(self.buckets.sizes(shape)), dtype=torch.int32)
            self._programs[shape] = Program(step, [example], self._device, self._pages)
        return self._programs[shape]
