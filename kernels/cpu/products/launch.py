"""Launches the products: with one matrix, or with a stack of them that rows are routed to."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from kvferry.kernels.contract import MatrixStack
from kvferry.kernels.cpu import jit
from kvferry.kernels.cpu.launcher import Launcher
from kvferry.kernels.cpu.products import adapters, experts, float_product, scaled_inputs, scaled_product
from kvferry.kernels.cpu.products.coding import Coding
from kvferry.kernels.cpu.products.matrix import CpuMatrix
from kvferry.kernels.cpu.products.product import Block, ProductArguments
from kvferry.kernels.cpu.products.scaled_inputs import RoundArguments, RoutedArguments
from kvferry.kernels.cpu.products.scaled_matrix import ScaledMatrix
from kvferry.kernels.cpu.products.scaled_product import WeightArguments
from kvferry.kernels.cpu.program import ALL_ROWS, ROWS_PER_ITEM, Argument, as_word
from kvferry.kernels.operands import Activation, Batch, Clamp, Routing


class _Pairs(NamedTuple):
    """A step's rows, each once for every expert that it chose."""

    rows: int
    top_k: int
    weights: Tensor
    places: Tensor
    blocks: Tensor
    # Only the step itself finds these two.
    pair_count: Tensor
    block_count: Tensor


def form_of(matrix: CpuMatrix) -> tuple[torch.dtype | Coding, tuple[Argument, ...]]:
    """What its kernels are specialised for, and the further arguments that they take."""
    if isinstance(matrix, ScaledMatrix):
        factor_bytes = matrix.factors.nbytes // matrix.items
        return matrix.coding, WeightArguments[Argument](
            matrix.factors, factor_bytes, matrix.groups, matrix.stream_words
        )
    return matrix.dtype, ()


def linear(
    launcher: Launcher,
    x: Tensor,
    matrix: CpuMatrix,
    y: Tensor,
    activation: Activation | None,
    soft_cap: float,
    accumulate: bool,
    adapted: Batch | None = None,
) -> None:
    """With `adapted`, the rows are that batch's, and get the updates of their adapters."""
    rows, (form, more), (kernel, block_rows) = len(x), form_of(matrix), _kernel(matrix)
    updates = _updates(launcher, x, matrix, adapted) if adapted else None
    if isinstance(matrix, ScaledMatrix):
        rounded = launcher.output(rows, _rounded_width(matrix))
        header = launcher.by_rows(scaled_inputs.round_inputs, matrix.coding, per_item=ROWS_PER_ITEM)
        launcher.launch(header, _round_arguments(x, rounded, matrix), rows)
        x = rounded
    sizes = (matrix.inputs, matrix.outputs, matrix.items, block_rows)
    ending = (soft_cap, accumulate, updates)
    arguments = ProductArguments[Argument](x, matrix.data, matrix.bias, y, *sizes, *ending, None, None)
    header = launcher.by_rows(kernel, form, activation, matrix.gated, per_item=block_rows, repeats=matrix.items)
    launcher.launch(header, (*arguments, *more), adapted or rows)


def _updates(launcher: Launcher, x: Tensor, matrix: CpuMatrix, batch: Batch) -> Tensor:
    held = matrix.adapters
    assert isinstance(held, adapters.CpuAdapters)
    for kernel, weights, width, items in (
        (adapters.shrink, held.a, held.shrink_items * adapters.VECTORS, held.shrink_items),
        (adapters.expand, held.b, matrix.outputs * (1 + matrix.gated), held.expand_items),
    ):
        y, table = launcher.output(len(x), width), (held.table, held.table.shape[1])
        arguments = adapters.AdapterArguments[Argument](
            x, x.shape[1], y, width, weights, weights.shape[1], *table, items
        )
        launcher.launch(launcher.by_adapters(kernel, weights.dtype, repeats=items), arguments, batch)
        x = y
    return x


def routed_experts(
    launcher: Launcher,
    x: Tensor,
    scores: Tensor,
    stacks: tuple[MatrixStack, MatrixStack],
    routing: Routing,
    y: Tensor,
    accumulate: bool,
) -> None:
    ups, downs = (cast(Sequence[CpuMatrix], stack.matrices) for stack in stacks)
    assert (x.shape[1], scores.shape[1], ups[0].outputs) == (ups[0].inputs, len(ups), downs[0].inputs)
    launcher.keep(stacks)  # the products get their addresses in tables
    pairs = _route(launcher, scores, routing, block_rows=min(_kernel(each[0])[1] for each in (ups, downs)))
    inner = _routed_product(launcher, _scattered(launcher, x, ups, pairs), ups, pairs, routing.activation)
    results = _routed_product(launcher, _rounded_pairs(launcher, inner, downs, pairs), downs, pairs, None)
    arguments = experts.PairArguments[Argument](y, results, downs[0].outputs, pairs.places, pairs.top_k)
    header = launcher.by_rows(experts.weighted_sum, per_item=ROWS_PER_ITEM)
    launcher.launch(header, (*arguments, *experts.SumArguments[Argument](pairs.weights, accumulate)), pairs.rows)


def _route(launcher: Launcher, scores: Tensor, routing: Routing, block_rows: int) -> _Pairs:
    (rows, count), top_k = scores.shape, routing.top_k
    assert top_k <= count
    chosen, weights, places = (launcher.output(rows, top_k) for _ in range(3))
    routes = experts.RouteArguments[Argument](scores, chosen, weights, routing.renormalize, routing.scales)
    launcher.launch(launcher.by_rows(experts.route, count, top_k, per_item=ROWS_PER_ITEM), routes, rows)
    blocks, counts = launcher.output(rows, top_k * len(Block._fields)), torch.zeros(2, dtype=torch.int64)
    groups = experts.GroupArguments[Argument](chosen, places, blocks, block_rows, counts)
    launcher.launch(launcher.by_rows(experts.group, count, top_k, per_item=ALL_ROWS), groups, rows)
    return _Pairs(rows, top_k, weights, places, blocks, *counts)


def _scattered(launcher: Launcher, x: Tensor, matrices: Sequence[CpuMatrix], pairs: _Pairs) -> Tensor:
    """Each row at the places of its pairs, as the matrices take their inputs."""
    matrix = matrices[0]
    if isinstance(matrix, ScaledMatrix) and matrix.order is None:  # one rounding serves every expert
        y = launcher.output(pairs.rows, pairs.top_k * _rounded_width(matrix))
        header = launcher.by_rows(scaled_inputs.round_inputs, matrix.coding, pairs.top_k, per_item=ROWS_PER_ITEM)
        launcher.launch(header, (*_round_arguments(x, y, matrix), pairs.places), pairs.rows)
        return y
    y = launcher.output(pairs.rows, pairs.top_k * matrix.inputs)
    arguments = experts.PairArguments[Argument](x, y, matrix.inputs, pairs.places, pairs.top_k)
    launcher.launch(launcher.by_rows(experts.scatter, per_item=ROWS_PER_ITEM), arguments, pairs.rows)
    return _rounded_pairs(launcher, y, matrices, pairs)


def _rounded_pairs(launcher: Launcher, x: Tensor, matrices: Sequence[CpuMatrix], pairs: _Pairs) -> Tensor:
    matrix = matrices[0]
    if not isinstance(matrix, ScaledMatrix):
        return x
    y = launcher.output(pairs.rows, pairs.top_k * _rounded_width(matrix))
    arguments = _round_arguments(x, y, matrix)._replace(order=_table(matrices, "order"))
    header = launcher.by_count(pairs.block_count, scaled_inputs.round_pairs, matrix.coding)
    launcher.launch(header, (*arguments, *RoutedArguments[Argument](pairs.blocks, pairs.pair_count)), pairs.rows)
    return y


def _routed_product(
    launcher: Launcher, x: Tensor, matrices: Sequence[CpuMatrix], pairs: _Pairs, activation: Activation | Clamp | None
) -> Tensor:
    matrix = matrices[0]
    (form, more), (kernel, block_rows) = form_of(matrix), _kernel(matrix)
    if isinstance(more, WeightArguments):
        more = more._replace(factors=_table(matrices, "factors"))
    y = launcher.output(pairs.rows, pairs.top_k * matrix.outputs)
    sizes = (matrix.inputs, matrix.outputs, matrix.items, block_rows)
    tables = (_table(matrices, "data"), _table(matrices, "bias"))
    arguments = ProductArguments[Argument](x, *tables, y, *sizes, 0, False, None, pairs.blocks, pairs.pair_count)
    header = launcher.by_count(pairs.block_count, kernel, form, activation, matrix.gated, True, repeats=matrix.items)
    launcher.launch(header, (*arguments, *more), pairs.rows)
    return y


def _kernel(matrix: CpuMatrix) -> tuple[jit.Generator, int]:
    """Its product, and the most rows that an item of it takes."""
    if isinstance(matrix, ScaledMatrix):
        return scaled_product.scaled_product, scaled_product.BLOCK_ROWS
    return float_product.float_product, float_product.block_rows(matrix.inputs)


def _rounded_width(matrix: ScaledMatrix) -> int:
    return matrix.groups * matrix.coding.record_words


def _round_arguments(x: Tensor, y: Tensor, matrix: ScaledMatrix) -> RoundArguments[Argument]:
    return RoundArguments[Argument](x, y, matrix.inputs, matrix.groups, matrix.order)


def _table(matrices: Sequence[CpuMatrix], name: str) -> Tensor:
    return torch.tensor([as_word(getattr(each, name)) for each in matrices], dtype=torch.int64)
