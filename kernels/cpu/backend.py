"""The kernel contract on the CPU fast path. Activations are float32 whatever the weights are."""

import itertools
import logging
from array import array
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kvferry.kernels.adapters import AdapterShape, MatrixAdapters
from kvferry.kernels.collective import ALONE, Rendezvous, TorchCollective
from kvferry.kernels.contract import (
    AttentionKernel,
    Forward,
    Head,
    KVStore,
    Matrix,
    MatrixStack,
    PackedShape,
    Placement,
    QuantizingBackend,
    StateStore,
)
from kvferry.kernels.cpu import amx, attention, delta_net, draw, exchange, rowwise
from kvferry.kernels.cpu.launcher import Launcher
from kvferry.kernels.cpu.products import embedding, launch
from kvferry.kernels.cpu.products.adapters import CpuAdapters
from kvferry.kernels.cpu.products.coding import Coding
from kvferry.kernels.cpu.products.matrix import Arena, CpuMatrix, FloatMatrix
from kvferry.kernels.cpu.products.packed import PackedMatrix
from kvferry.kernels.cpu.products.scaled_matrix import Bfloat16Matrix, IntegerMatrix
from kvferry.kernels.cpu.program import ALL_ROWS, ROWS_PER_ITEM, Argument, address
from kvferry.kernels.cpu.store import CpuStore
from kvferry.kernels.cpu.target import Target, host
from kvferry.kernels.operands import Activation, AttentionLayer, Batch, DeltaLayer, Draw, KVShape, Norm, Routing
from kvferry.kernels.packing import Packing, Use
from kvferry.kernels.registry import AMX

logger = logging.getLogger(__name__)


class CpuAttention(AttentionKernel):
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    def __call__(self, queries: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        assert isinstance(store, CpuStore)
        shape, launcher = store.shape, self._launcher
        result = launcher.output(*queries.shape)
        softmax = (float(layer.scale), layer.window or attention.NO_WINDOW, float(layer.soft_cap or 0), layer.sinks)
        arguments = attention.AttentionArguments[Argument](_checked(queries), result, *softmax)
        header = launcher.by_spans(attention.attention, shape.head_dim, shape.dtype, repeats=shape.kv_heads)
        launcher.launch(header, (*store.arguments(layer), *arguments), batch)
        return result


class CpuBackend(QuantizingBackend):
    name = "cpu"
    device = torch.device("cpu")

    def __init__(self, threads: int, target: Target | None = None, group: Rendezvous = ALONE) -> None:
        self.threads, self._group = threads, group
        self._gloo = None if group.on_one_host else TorchCollective(group, self.device)
        self._shared = exchange.open_shared(group) if group.on_one_host else None
        self._launcher = Launcher(target or host(), self.threads)
        self._arena = Arena()
        self.attention = CpuAttention(self._launcher)

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def new_matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False) -> Matrix:
        target = self._launcher.target
        if dtype == torch.bfloat16 and target.amx:
            return Bfloat16Matrix(outputs, inputs, gated, target.lanes, self._arena)
        # x86 multiplies 16-bit integers at twice the rate of floats. They hold bfloat16's 8 bits, but not float16's 11.
        if dtype == torch.bfloat16 and not target.is_arm:
            return self.new_quantized_matrix(outputs, inputs, dtype, gated, 16)
        return FloatMatrix(outputs, inputs, dtype, gated, target.lanes, self._arena)

    def new_quantized_matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, bits: int) -> Matrix:
        target = self._launcher.target
        return IntegerMatrix(outputs, inputs, dtype, gated, target.lanes, Coding.of(target, bits), self._arena)

    def keeps_packed(self, packing: Packing, dtype: torch.dtype, use: Use) -> bool:
        return True

    def new_packed_matrix(self, shape: PackedShape) -> Matrix:
        return PackedMatrix(shape, self._launcher.target, self._arena)

    def new_store(self, shape: KVShape, num_blocks: int) -> KVStore:
        return CpuStore(shape, num_blocks)

    def embed(
        self,
        table: Matrix,
        batch: Batch,
        *,
        by_position: bool = False,
        offset: int = 0,
        scale: float = 1.0,
        add_to: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(table, CpuMatrix)
        y = self._result(batch.rows, table.inputs, add_to)
        accumulate = add_to is not None
        arguments = embedding.EmbedArguments[Argument](
            table.data, y, table.items, table.outputs, table.inputs, by_position, offset, float(scale), accumulate
        )
        form, more = launch.form_of(table)
        header = self._launcher.by_rows(embedding.embed, form, per_item=ROWS_PER_ITEM)
        self._launcher.launch(header, (*arguments, *more), batch)
        return y

    def norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        rows, width = x.shape
        y = self._result(rows, width, add_to)
        arguments = rowwise.NormArguments[Argument](
            _checked(x), y, width, norm.weight, norm.bias, float(norm.eps), norm.centered, add_to is not None
        )
        self._launcher.launch(self._launcher.by_rows(rowwise.norm, per_item=ROWS_PER_ITEM), arguments, rows)
        return y

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        activation: Activation | None = None,
        soft_cap: float | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(matrix, CpuMatrix) and _checked(x).shape[1] == matrix.inputs
        y = self._result(len(x), matrix.outputs, add_to)
        launch.linear(self._launcher, x, matrix, y, activation, float(soft_cap or 0), add_to is not None)
        return y

    def new_adapters(self, matrix: Matrix, shape: AdapterShape) -> MatrixAdapters:
        assert (shape.inputs, sum(shape.segments)) == (matrix.inputs, matrix.outputs * (1 + matrix.gated))
        return CpuAdapters(shape, matrix.dtype, self._launcher.target.lanes, self._arena)

    def adapted_linear(
        self,
        x: Tensor,
        matrix: Matrix,
        batch: Batch,
        *,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(matrix, CpuMatrix) and _checked(x).shape[1] == matrix.inputs
        y = self._result(len(x), matrix.outputs, add_to)
        launch.linear(self._launcher, x, matrix, y, activation, 0.0, add_to is not None, batch)
        return y

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        up: MatrixStack,
        down: MatrixStack,
        routing: Routing,
        add_to: Tensor | None = None,
    ) -> Tensor:
        y = self._result(len(x), down.matrices[0].outputs, add_to)
        launch.routed_experts(self._launcher, _checked(x), _checked(scores), (up, down), routing, y, add_to is not None)
        return y

    def multiply(self, x: Tensor, by: Tensor | float, *, sigmoid: bool = False, add_to: Tensor | None = None) -> Tensor:
        rows, width = x.shape
        if isinstance(by, Tensor):
            variant = {1: "column", width: "rows"}[_checked(by).shape[1]], sigmoid
        else:
            variant, by = ("number", False), float(by)
        y = self._result(rows, width, add_to)
        arguments = rowwise.MultiplyArguments[Argument](_checked(x), y, width, by, add_to is not None)
        header = self._launcher.by_rows(rowwise.multiply, *variant, per_item=ROWS_PER_ITEM)
        self._launcher.launch(header, arguments, rows)
        return y

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        *starts, width = itertools.accumulate((_checked(part).shape[1] for part in parts), initial=0)
        y = self._launcher.output(len(parts[0]), width)
        for part, first in zip(parts, starts, strict=True):
            arguments = rowwise.CopyArguments[Argument](part, y, part.shape[1], width, first)
            header = self._launcher.by_rows(rowwise.copy_columns, per_item=ROWS_PER_ITEM)
            self._launcher.launch(header, arguments, len(y))
        return y

    def rotate_and_cache(self, qkv: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        assert isinstance(store, CpuStore)
        shape, (rows, width) = store.shape, _checked(qkv).shape
        queries = self._launcher.output(rows, layer.heads * shape.head_dim)
        pairs = 0 if layer.rotary is None else _checked(layer.rotary).shape[-1]
        arguments = [*store.arguments(layer)]
        arguments += rowwise.RotateArguments[Argument](qkv, width, queries, layer.rotary, pairs, layer.shared_kv)
        for norm in (layer.query_norm, layer.key_norm, layer.value_norm):
            arguments += rowwise.HeadNorm[Argument](norm.weight, float(norm.eps)) if norm else (None, 0)
        header = self._launcher.by_spans(rowwise.rotate_and_cache, shape.head_dim, shape.dtype, repeats=shape.kv_heads)
        self._launcher.launch(header, tuple(arguments), batch)
        return queries

    def delta_net(self, projected: Tensor, states: StateStore, layer: DeltaLayer, batch: Batch) -> Tensor:
        shape = states.shape
        assert _checked(projected).shape[1] == sum(shape.projected_widths)
        result = self._launcher.output(len(projected), shape.value_heads * shape.value_dim)
        slots = (states.data[0, layer.index], states.data.stride(0))
        weights = map(_checked, (layer.conv, layer.decay_rate, layer.decay_bias, layer.norm.weight))
        arguments = delta_net.DeltaArguments[Argument]._make(
            (projected, result, shape.key_heads, *slots, *weights, float(layer.norm.eps))
        )
        head = delta_net.HeadShape(shape.key_dim, shape.value_dim, shape.values_per_key, shape.conv_kernel)
        header = self._launcher.by_sequences(delta_net.delta_net, head, repeats=shape.key_heads)
        self._launcher.launch(header, arguments, batch)
        return result

    def all_reduce(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        if self._gloo:
            return self._gloo.all_reduce(x, add_to)
        y, group = x if add_to is None else _checked(add_to), self._group
        arguments = exchange.ExchangeArguments[Argument](
            _checked(x), y, x.shape[1], self._shared, group.rank, group.size, add_to is not None
        )
        self._launcher.launch(self._launcher.by_rows(exchange.all_reduce, per_item=ALL_ROWS), arguments, len(x))
        return y

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        records = array("B", b"".join([draw.DRAW_RECORD.pack(*each) for each in draws]))
        tokens = array("q", bytes(8 * len(draws)))
        arguments = draw.DrawArguments[Argument](_checked(logits), logits.shape[1], address(records), address(tokens))
        self._launcher.launch(self._launcher.by_rows(draw.draw, per_item=1), arguments, len(draws))
        return tokens.tolist()

    def compile(self, forward: Forward, max_rows: int) -> Forward:
        return forward if self._gloo else self._launcher.compile(forward, max_rows)  # gloo is called from Python

    def compile_head(self, head: Head, width: int, max_rows: int) -> Head:
        replay = self._launcher.compile_head(head, width, max_rows)
        return lambda hidden: replay(_checked(hidden))

    def close(self) -> None:
        self._launcher.pool.close()

    def _result(self, rows: int, width: int, add_to: Tensor | None) -> Tensor:
        return self._launcher.output(rows, width) if add_to is None else _checked(add_to)


def open_backend(placement: Placement) -> CpuBackend:
    wanted = AMX.name in placement.options
    if refusal := wanted and amx.refusal():
        if placement.strict:
            raise PermissionError(refusal)
        logger.warning("%s. Going on without it.", refusal)
    return CpuBackend(placement.thread_count, replace(host(), amx=wanted and not refusal), placement.group)


def _checked(activations: Tensor) -> Tensor:
    """Generated code sees only an address, so anything else would read the wrong memory."""
    assert activations.dtype == torch.float32 and activations.is_contiguous()
    return activations
