"""Gives the fused kernels their grids and arguments."""

import torch
import triton
from torch import Tensor

from kvferry.kernels.cuda.draw import DrawBatch
from kvferry.kernels.cuda.fused import kernels
from kvferry.kernels.cuda.staging import Staged
from kvferry.kernels.cuda.store import CudaStore
from kvferry.kernels.operands import Activation, AttentionLayer, Clamp, Norm

TILE = 2048  # columns of one program


def norm(x: Tensor, norm: Norm, add_to: Tensor | None) -> Tensor:
    rows, width = x.shape
    result, tile = torch.empty_like(x) if add_to is None else add_to, triton.next_power_of_2(width)
    assert x.is_contiguous() and result.is_contiguous()
    kernels.norm[(rows,)](
        x,
        result,
        norm.weight,
        norm.bias,
        float(norm.eps),
        WIDTH=width,
        CENTERED=norm.centered,
        ADD=add_to is not None,
        TILE=tile,
        num_warps=_norm_warps(tile),
    )
    return result


def add_and_norm(x: Tensor, norm: Norm | None, add_to: Tensor, next_norm: Norm) -> Tensor:
    rows, width = x.shape
    result, tile = torch.empty_like(x), triton.next_power_of_2(width)
    assert x.is_contiguous() and add_to.is_contiguous()
    kernels.add_and_norm[(rows,)](
        x,
        add_to,
        result,
        *((norm.weight, norm.bias, float(norm.eps)) if norm else (None, None, None)),
        next_norm.weight,
        next_norm.bias,
        float(next_norm.eps),
        WIDTH=width,
        CENTERED=bool(norm and norm.centered),
        NEXT_CENTERED=next_norm.centered,
        TILE=tile,
        num_warps=_norm_warps(tile),
    )
    return result


def activate(parts: Tensor, gated: bool, activation: Activation | Clamp | None, soft_cap: float | None) -> Tensor:
    rows, width = len(parts), parts.shape[1] // (1 + gated)
    result = parts.new_empty(rows, width)
    kernels.activate[rows, triton.cdiv(width, TILE)](
        parts,
        result,
        float(soft_cap) if soft_cap else None,
        *(map(float, activation) if isinstance(activation, Clamp) else (None, None)),
        WIDTH=width,
        GATED=gated,
        ACTIVATION=activation if isinstance(activation, str) else "none",
        TILE=TILE,
    )
    return result


def multiply(x: Tensor, by: Tensor | float, sigmoid: bool, add_to: Tensor | None) -> Tensor:
    rows, width = x.shape
    result = torch.empty_like(x) if add_to is None else add_to
    by_width = by.shape[1] if isinstance(by, Tensor) else 0
    assert x.is_contiguous() and result.is_contiguous()
    kernels.multiply[rows, triton.cdiv(width, TILE)](
        x,
        by.contiguous() if isinstance(by, Tensor) else float(by),
        result,
        WIDTH=width,
        BY_WIDTH=by_width,
        SIGMOID=sigmoid and by_width > 0,
        ADD=add_to is not None,
        TILE=TILE,
    )
    return result


def rotate_and_cache(qkv: Tensor, store: CudaStore, layer: AttentionLayer, step: Staged) -> Tensor:
    kv_heads, dim, table = store.shape.kv_heads, store.shape.head_dim, step.pages[layer.group]
    queries, share = qkv.new_empty(len(qkv), layer.heads * dim), layer.heads // kv_heads
    tile_share, tile_dim = triton.next_power_of_2(share), triton.next_power_of_2(dim)
    assert qkv.is_contiguous()
    kernels.rotate_and_cache[len(qkv), kv_heads](
        qkv,
        queries,
        *((None,) * 4 if layer.shared_kv else store.pages(layer.index)),
        step.positions,
        step.sequence_of_row,
        table,
        table.stride(0),
        layer.rotary,
        *_weight_and_eps(layer.query_norm),
        *_weight_and_eps(layer.key_norm),
        *_weight_and_eps(layer.value_norm),
        KV_HEADS=kv_heads,
        SHARE=share,
        DIM=dim,
        PAIRS=dim // 2 if layer.rotary is None else layer.rotary.shape[2],
        PAGE=store.shape.block_size,
        TILE_SHARE=tile_share,
        TILE_DIM=tile_dim,
        num_warps=2 if tile_share * tile_dim <= 2048 else 4,
    )
    return queries


def sample(logits: Tensor, batch: DrawBatch) -> Tensor:
    size = (len(batch.rows), triton.cdiv(logits.shape[1], TILE))
    scores, ids = logits.new_empty(size), batch.rows.new_empty(size)
    kernels.sample[size](logits.contiguous(), *batch, scores, ids, VOCABULARY=logits.shape[1], TILE=TILE)
    return ids.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def _norm_warps(tile: int) -> int:
    return max(1, min(16, tile // 512))


def _weight_and_eps(norm: Norm | None) -> tuple[Tensor, float] | tuple[None, None]:
    return (norm.weight, float(norm.eps)) if norm else (None, None)
