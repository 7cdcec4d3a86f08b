"""Runs whole steps. For the conformance suite it also runs each traced operation alone, as a graph of its own."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kvferry.kernels.contract import AttentionKernel, Backend, Forward, Head, KVStore, Matrix, MatrixStack, Placement
from kvferry.kernels.cpu.backend import CpuBackend
from kvferry.kernels.openvino.compiled import Compiled
from kvferry.kernels.openvino.library import Model, ov
from kvferry.kernels.openvino.store import OpenVinoStore
from kvferry.kernels.openvino.tracer import Tracer, Value
from kvferry.kernels.operands import AttentionLayer, Batch, Draw, KVShape, Norm, Routing
from kvferry.kernels.reference.backend import ReferenceBackend


def open_backend(placement: Placement) -> Backend:
    return OpenVinoBackend(placement.threads)


class _Attention(AttentionKernel):
    def __init__(self, threads: int | None) -> None:
        self._threads = threads

    def __call__(self, queries: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        """Paged attention writes the rows' keys and values and clears the rest of their page, so it gets a copy."""
        assert isinstance(store, OpenVinoStore)
        store = copy.deepcopy(store)
        keys, values = store.read(layer.index, batch.slots(layer.group, store.shape.block_size))
        given, tracer = {"q": queries, "k": keys.flatten(1), "v": values.flatten(1)}, Tracer()
        traced: Any = Value(*(tracer.given(name, tensor.shape[1]).node for name, tensor in given.items()))
        model = tracer.finish(y=tracer.attention(traced, store, layer, batch))
        return Compiled(model, self._threads, store)(batch, **given)[0].clone()


class OpenVinoBackend(ReferenceBackend):
    def __init__(self, threads: int | None) -> None:
        super().__init__()
        self.threads = threads
        self.attention = _Attention(threads)
        self._sampler = CpuBackend(1)  # it needs no sort for top_p

    def bind(self, model: Model, store: KVStore) -> tuple[Forward, Head]:
        """`model` has two parts: from a step's inputs to `hidden`, and from `rows` of that to `logits`."""
        assert isinstance(store, OpenVinoStore)
        rows = [each for each in model.get_parameters() if "rows" in each.output(0).names]
        others = [each for each in model.get_parameters() if "rows" not in each.output(0).names]
        hidden, logits = model.get_results()
        self.step = step = Compiled(ov.Model([hidden], others), self.threads, store)
        head = Compiled(ov.Model([logits], rows), self.threads, store)
        return lambda batch: step(batch)[0], lambda hidden: head(rows=hidden)[0]

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def new_store(self, shape: KVShape, num_blocks: int) -> KVStore:
        return OpenVinoStore(shape, num_blocks)

    def embed(self, table: Matrix, batch: Batch, *, add_to: Tensor | None = None, **how: Any) -> Tensor:
        return self._alone(lambda tracer, **given: tracer.embed(table, batch, **how, **given), batch, add_to=add_to)

    def norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        return self._alone(lambda tracer, **given: tracer.norm(norm=norm, **given), x=x, add_to=add_to)

    def linear(self, x: Tensor, matrix: Matrix, *, add_to: Tensor | None = None, **how: Any) -> Tensor:
        return self._alone(lambda tracer, **given: tracer.linear(matrix=matrix, **how, **given), x=x, add_to=add_to)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        up: MatrixStack,
        down: MatrixStack,
        routing: Routing,
        add_to: Tensor | None = None,
    ) -> Tensor:
        def traced(tracer: Tracer, **given: Value) -> Any:
            return tracer.experts(up=up, down=down, routing=routing, **given)

        return self._alone(traced, x=x, scores=scores, add_to=add_to)

    def multiply(self, x: Tensor, by: Tensor | float, *, sigmoid: bool = False, add_to: Tensor | None = None) -> Tensor:
        def traced(tracer: Tracer, by: Any = by, **given: Value) -> Any:
            return tracer.multiply(by=by, sigmoid=sigmoid, **given)

        return self._alone(traced, x=x, by=by if isinstance(by, Tensor) else None, add_to=add_to)

    def rotate_and_cache(self, qkv: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        tracer, shape = Tracer(), store.shape
        traced = tracer.rotate_and_cache(tracer.given("qkv", qkv.shape[1]), store, layer, batch)
        model = tracer.finish(q=Value(traced.node), k=Value(traced.keys), v=Value(traced.values))
        queries, keys, values = Compiled(model, self.threads)(batch, qkv=qkv)
        size = (batch.rows, shape.kv_heads, shape.head_dim)
        store.write(layer.index, keys.view(size), values.view(size), batch.slots(layer.group, shape.block_size))
        return queries.clone()

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return self._sampler.draw(logits, draws)

    def close(self) -> None:
        self._sampler.close()

    def _alone(self, operation: Callable[..., Value], batch: Batch | None = None, **tensors: Tensor | None) -> Tensor:
        tracer, given = Tracer(), {name: tensor for name, tensor in tensors.items() if tensor is not None}
        result = operation(tracer, **{name: tracer.given(name, tensor.shape[1]) for name, tensor in given.items()})
        y = Compiled(tracer.finish(y=result), self.threads)(batch, **given)[0]
        return given["add_to"].copy_(y) if "add_to" in given else y.clone()
