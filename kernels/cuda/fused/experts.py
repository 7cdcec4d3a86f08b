"""Routed experts: choose, group by expert, two products, and a weighted sum.

A pair is one row with one of its experts. No size depends on the routing and nothing is read back, so a graph can
hold it all. No kernel uses atomics, and a row's pairs are added from its best expert to its worst.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry.kernels.contract import MatrixStack
from kvferry.kernels.cuda.fused import launch, packed
from kvferry.kernels.cuda.fused.product import product, tiles_for
from kvferry.kernels.cuda.fused.rows import Rows, grouped
from kvferry.kernels.cuda.matrices import CudaStack
from kvferry.kernels.cuda.packed import CudaPackedStack
from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import Activation, Clamp, Routing

TILE = 1024  # columns


@triton.jit
def route(
    scores: tl.tensor,
    scales: tl.tensor,  # or None
    chosen: tl.tensor,  # [row, choice]
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_CHOICES: tl.constexpr,
) -> None:
    row, experts, choices = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_EXPERTS), tl.arange(0, TILE_CHOICES)
    left = experts < EXPERTS
    own = tl.load(scores + row * EXPERTS + experts, mask=left, other=-float("inf")).to(tl.float32)
    own = tl.where(own == own, own, -float("inf"))  # a row of NaNs must still choose experts that exist
    peak = tl.max(own, 0)
    winners, masses = tl.zeros([TILE_CHOICES], tl.int32), tl.zeros([TILE_CHOICES], tl.float32)
    for choice in range(TOP_K):
        best = tl.max(tl.where(left, own, -float("inf")), 0)
        winner = tl.min(tl.where(left & (own == best), experts, EXPERTS), 0)
        left &= experts != winner
        winners = tl.where(choices == choice, winner, winners)
        masses = tl.where(choices == choice, tl.exp(best - peak), masses)
    masses /= tl.sum(masses, 0) if RENORMALIZE else tl.sum(tl.exp(own - peak), 0)
    if scales is not None:
        masses *= tl.load(scales + winners)
    tl.store(chosen + row * TOP_K + choices, winners, mask=choices < TOP_K)
    tl.store(weights + row * TOP_K + choices, masses, mask=choices < TOP_K)


@triton.jit
def combine(
    pairs: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, total = columns < WIDTH, tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = row * TOP_K + choice
        total += tl.load(weights + pair) * tl.load(pairs + pair * WIDTH + columns, mask=inside, other=0.0)
    if ADD:
        total += tl.load(result + row * WIDTH + columns, mask=inside, other=0.0)
    tl.store(result + row * WIDTH + columns, total, mask=inside)


def experts(
    x: Tensor,
    scores: Tensor,
    up: MatrixStack,
    down: MatrixStack,
    routing: Routing,
    add_to: Tensor | None,
    streams: Streams,
    invariant: bool,
) -> Tensor:
    chosen, weights = _route(scores, routing)
    pairs, count = chosen.numel(), len(up.matrices)
    # So few pairs seldom share an expert, and grouping them would save no reads.
    few = len(x) == 1 or 4 * pairs <= count
    rows = Rows(chosen=chosen) if few else grouped(chosen, count)

    def multiply(x: Tensor, stack: MatrixStack, rows: Rows, activation: Activation | Clamp | None = None) -> Tensor:
        if isinstance(stack, CudaPackedStack):
            parts = packed.product(x, stack.first, streams, invariant, rows=rows, matrices=count)
            return launch.activate(parts, True, activation, None) if activation else parts
        assert isinstance(stack, CudaStack)
        tiles = tiles_for(pairs / count, x.dtype, invariant)
        return product(x, stack.weight, stack.bias, tiles, rows=rows, gated=bool(activation), activation=activation)

    inner = multiply(x, up, rows._replace(repeat=routing.top_k), routing.activation)
    outer = multiply(inner, down, rows)

    width = outer.shape[1]
    result = x.new_empty(len(x), width) if add_to is None else add_to
    assert result.is_contiguous()
    combine[len(x), triton.cdiv(width, TILE)](
        outer, weights, result, WIDTH=width, TOP_K=routing.top_k, ADD=add_to is not None, TILE=TILE
    )
    return result


def _route(scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    rows, count = scores.shape
    chosen = scores.new_empty(rows, routing.top_k, dtype=torch.int32)
    weights = torch.empty_like(chosen, dtype=torch.float32)
    route[(rows,)](
        scores.contiguous(),
        routing.scales,
        chosen,
        weights,
        EXPERTS=count,
        TOP_K=routing.top_k,
        RENORMALIZE=routing.renormalize,
        TILE_EXPERTS=triton.next_power_of_2(count),
        TILE_CHOICES=triton.next_power_of_2(routing.top_k),
        num_warps=1,
    )
    return chosen, weights
