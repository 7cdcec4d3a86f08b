"""Gives the fused kernels their grids and arguments."""

import torch
import triton
from torch import Tensor

from kvferry.kernels.cuda.draw import DrawBatch
from kvferry.kernels.cuda.fused import kernels
from kvferry.kernels.cuda.staging import Staged
from kvferry.kernels.cuda.store import CudaStore
from kvferry.kernels.operands import Activation, AttentionLayer, Norm

TILE = 2048  # columns of one program


class Fused:
    def norm(self, x: Tensor, norm: Norm, add_to: Tensor | None) -> Tensor:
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
            num_warps=max(1, min(16, tile // 512)),
        )
        return result

    def activate(self, parts: Tensor, gated: bool, activation: Activation | None, soft_cap: float | None) -> Tensor:
        rows, width = len(parts), parts.shape[1] // (1 + gated)
        result = parts.new_empty(rows, width)
        kernels.activate[rows, triton.cdiv(width, TILE)](
            parts,
            result,
            float(soft_cap) if soft_cap else None,
            WIDTH=width,
            GATED=gated,
            ACTIVATION=activation or "none",
            TILE=TILE,
        )
        return result

    def rotate_and_cache(self, qkv: Tensor, store: CudaStore, layer: AttentionLayer, step: Staged) -> Tensor:
        shape, table, query_norm, key_norm = store.shape, step.pages[layer.group], layer.query_norm, layer.key_norm
        queries, share = qkv.new_empty(len(qkv), layer.heads * shape.head_dim), layer.heads // shape.kv_heads
        norms = (query_norm.weight, key_norm.weight, key_norm.eps) if query_norm and key_norm else (None, None, 0.0)
        assert qkv.is_contiguous()
        kernels.rotate_and_cache[len(qkv), shape.kv_heads](
            qkv,
            queries,
            *store.pages(layer.index),
            step.positions,
            step.sequence_of_row,
            table,
            table.stride(0),
            layer.rotary,
            *norms,
            KV_HEADS=shape.kv_heads,
            SHARE=share,
            DIM=shape.head_dim,
            PAGE=shape.block_size,
            TILE_SHARE=triton.next_power_of_2(share),
            TILE_DIM=triton.next_power_of_2(shape.head_dim),
            num_warps=2,
        )
        return queries

    def sample(self, logits: Tensor, batch: DrawBatch) -> Tensor:
        size = (len(batch.rows), triton.cdiv(logits.shape[1], TILE))
        scores, ids = logits.new_empty(size), batch.rows.new_empty(size)
        kernels.sample[size](logits.contiguous(), *batch, scores, ids, VOCABULARY=logits.shape[1], TILE=TILE)
        return ids.gather(1, scores.argmax(1, keepdim=True))[:, 0]
