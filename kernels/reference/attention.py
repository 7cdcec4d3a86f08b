"""Paged attention by gathering each sequence's blocks."""

import torch
from torch import Tensor

from kvferry.kernels.contract import AttentionKernel, KVStore
from kvferry.kernels.encoding import recoded
from kvferry.kernels.operands import AttentionLayer, Batch
from kvferry.kernels.reference.store import ReferenceStore


class ReferenceAttention(AttentionKernel):
    def __call__(self, queries: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        assert isinstance(store, ReferenceStore)
        shape, device = store.shape, queries.device
        result = torch.empty_like(queries)
        for sequence, (start, end) in enumerate(zip(batch.starts[:-1], batch.starts[1:], strict=True)):
            positions = torch.from_numpy(batch.positions[start:end]).to(device)
            first = max(0, int(batch.positions[start]) - layer.window + 1) if layer.window else 0
            seen = torch.arange(first, int(batch.positions[end - 1]) + 1, device=device)
            blocks = torch.from_numpy(batch.tables[layer.group, sequence]).to(device)[seen // shape.block_size]
            stored = store.data[blocks, layer.index, :, seen % shape.block_size]
            keys, values = recoded(stored, torch.float32).unbind(1)

            grouped = queries[start:end].float().view(end - start, shape.kv_heads, -1, shape.head_dim)
            scores = torch.einsum("qhgd,thd->hgqt", grouped, keys) * layer.scale
            if layer.soft_cap:
                scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
            age = positions[:, None] - seen
            hidden = (age < 0) | (age >= layer.window) if layer.window else age < 0
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            result[start:end] = torch.einsum("hgqt,thd->qhgd", weights, values).flatten(1)
        return result
