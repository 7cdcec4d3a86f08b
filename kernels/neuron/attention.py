"""Attention over a padded table of blocks: gather them all, and mask what a token may not see."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.contract import AttentionKernel, KVStore
from kvferry.kernels.neuron.buckets import Buckets, Shape
from kvferry.kernels.neuron.store import XlaStore
from kvferry.kernels.operands import AttentionLayer, Batch, Bounds

HIDDEN = -1e30  # not -inf, which the Neuron compiler may saturate or turn into NaN


@dataclass(frozen=True, kw_only=True)
class PaddedBatch(Batch):
    """One pass, on the device. The host's arrays have the right sizes, but no contents."""

    device_token_ids: Tensor  # [rows]
    device_positions: Tensor  # [rows]
    device_slots: Tensor  # [layer groups, rows]
    device_tables: Tensor  # [layer groups, sequences, blocks]

    @classmethod
    def of(cls, numbers: Tensor, shape: Shape, buckets: Buckets) -> "PaddedBatch":
        ends = list(accumulate(buckets.sizes(shape)))
        token_ids, positions, slots, tables = numbers.tensor_split(ends[:-1])
        blank, size = np.zeros(len(token_ids), np.int32), (buckets.bounds.groups, shape.sequences, shape.blocks)
        return cls(
            blank,
            blank,
            np.arange(shape.sequences + 1, dtype=np.int32) * shape.tokens,
            np.zeros(size, np.int32),
            device_token_ids=token_ids,
            device_positions=positions,
            device_slots=slots.view(size[0], -1),
            device_tables=tables.view(size),
        )


class XlaAttention(AttentionKernel):
    def __call__(self, queries: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        assert isinstance(store, XlaStore)
        if isinstance(batch, PaddedBatch):
            return _attend(queries, store, layer, batch)
        # Outside a compiled step, as in the self-test: the same passes, one graph each.
        buckets = Buckets(batch.rows, Bounds(*batch.tables.shape), store.shape.block_size)
        given, result = queries.cpu(), torch.empty(queries.shape, dtype=queries.dtype)
        for shape, rows, numbers in buckets.passes(batch):
            padded = given.new_zeros(shape.sequences * shape.tokens, given.shape[1])
            padded[: len(rows)] = given[rows]
            part = PaddedBatch.of(torch.from_numpy(numbers).to(queries.device), shape, buckets)
            result[rows] = _attend(padded.to(queries.device), store, layer, part).cpu()[: len(rows)]
        return result.to(queries.device)


def _attend(queries: Tensor, store: XlaStore, layer: AttentionLayer, batch: PaddedBatch) -> Tensor:
    keys, values = store.read(layer.index, batch.device_tables[layer.group])
    sequences, context, kv_heads, dim = keys.shape
    positions = batch.device_positions.view(sequences, -1, 1)
    age = positions - torch.arange(context, dtype=torch.int32).to(queries.device)  # [sequence, query, key]
    seen = (age >= 0) & (age < layer.window) if layer.window else age >= 0

    grouped = queries.view(sequences, -1, kv_heads, layer.heads // kv_heads, dim)
    scores = torch.einsum("sqhgd,sthd->shgqt", grouped.float(), keys.float()) * layer.scale
    if layer.soft_cap:
        scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
    scores = scores.masked_fill(~seen[:, None, None], HIDDEN)
    if layer.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = layer.sinks.view(1, kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :context]
    # A block's unused rows hold what its last owner left, and a weight of 0 doesn't cancel a NaN.
    values = values.float().masked_fill(~seen.any(1)[:, :, None, None], 0)
    return torch.einsum("shgqt,sthd->sqhgd", weights, values).reshape(queries.shape).to(queries.dtype)
