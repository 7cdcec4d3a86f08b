"""Routed experts: choose, group by expert, two products, and a weighted sum.

A pair is one row with one of its experts. No size depends on the routing and nothing is read back, so a graph can
hold it all. No kernel uses atomics, and a row's pairs are added from its best expert to its worst.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvferry.kernels.cuda.fused.product import Rows, product, tiles_for
from kvferry.kernels.cuda.matrices import CudaStack
from kvferry.kernels.operands import Routing

TILE = 1024  # pairs or columns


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


@triton.jit(do_not_specialize=["count"])
def group(chosen: tl.tensor, order: tl.tensor, spans: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    """A counting sort of the pairs, in which each program places those of one expert."""
    expert, members = tl.program_id(0), tl.arange(0, TILE)
    earlier = tl.zeros([TILE], tl.int32)
    for start in range(0, count, TILE):
        pairs = start + members
        earlier += (tl.load(chosen + pairs, mask=pairs < count, other=expert) < expert).to(tl.int32)
    first = tl.sum(earlier, 0)
    end = first
    for start in range(0, count, TILE):
        pairs = start + members
        own = (tl.load(chosen + pairs, mask=pairs < count, other=-1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, pairs, mask=own > 0)
        end += tl.sum(own, 0)
    tl.store(spans + 2 * expert, first)
    tl.store(spans + 2 * expert + 1, end - first)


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
    x: Tensor, scores: Tensor, up: CudaStack, down: CudaStack, routing: Routing, add_to: Tensor | None, invariant: bool
) -> Tensor:
    chosen, weights = _route(scores, routing)
    pairs, count = chosen.numel(), len(up.weight)
    # So few pairs seldom share an expert, and grouping them would save no reads.
    few = len(x) == 1 or 4 * pairs <= count
    rows = Rows(chosen=chosen) if few else _grouped(chosen, count)
    tiles = tiles_for(pairs / count, x.dtype, invariant)
    repeated = rows._replace(repeat=routing.top_k)
    inner = product(x, up.weight, up.bias, tiles, rows=repeated, gated=True, activation=routing.activation)
    outer = product(inner, down.weight, down.bias, tiles, rows=rows)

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


def _grouped(chosen: Tensor, count: int) -> Rows:
    order, spans = torch.empty_like(chosen), chosen.new_empty(count, 2)
    group[(count,)](chosen, order, spans, chosen.numel(), TILE=TILE)
    return Rows(order=order, spans=spans)
