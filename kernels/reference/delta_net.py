"""The gated delta net, a token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from kvferry.kernels.contract import StateStore
from kvferry.kernels.operands import L2_EPS, Batch, DeltaLayer


def delta_net(projected: Tensor, states: StateStore, layer: DeltaLayer, batch: Batch) -> Tensor:
    assert batch.state_sources is not None and batch.state_targets is not None
    shape = states.shape

    def by_key_head(parts: tuple[Tensor, ...]) -> list[Tensor]:
        return [part.unflatten(1, (shape.key_heads, -1)) for part in parts]

    *qkv, z, b, a = projected.float().split(shape.projected_widths, dim=1)
    inputs = torch.cat(by_key_head(tuple(qkv)), -1)  # [row, key_head, q|k|v]
    taps = torch.cat(by_key_head(layer.conv.split(shape.projected_widths[:3], dim=1)), -1)
    decays = torch.exp(-layer.decay_rate * functional.softplus(a + layer.decay_bias))
    decays, strengths = by_key_head((decays, b.sigmoid()))  # [row, key_head, value head]
    results = inputs.new_empty(batch.rows, shape.key_heads, shape.values_per_key, shape.value_dim)

    for sequence, source in enumerate(batch.state_sources.tolist()):
        past, state = states.conv[source, layer.index], states.delta[source, layer.index]
        if source < 0:
            past, state = torch.zeros_like(past), torch.zeros_like(state)
        start, end = batch.starts[sequence : sequence + 2].tolist()
        history = torch.cat([past.transpose(0, 1), inputs[start:end]])
        mixed = functional.silu((history.unfold(0, shape.conv_kernel, 1) * taps.permute(1, 2, 0)).sum(-1))
        queries, keys, values = mixed.tensor_split([shape.key_dim, 2 * shape.key_dim], dim=-1)
        queries, keys = _unit(queries) * shape.key_dim**-0.5, _unit(keys)
        values = values.unflatten(-1, (-1, shape.value_dim))
        for step, row in enumerate(range(start, end)):
            query, key = queries[step, :, None, :, None], keys[step, :, None, :, None]
            state = state * decays[row, :, :, None, None]
            change = (values[step] - (key * state).sum(2)) * strengths[row, :, :, None]
            state = state + key * change[:, :, None]
            results[row] = (query * state).sum(2)
            for target in batch.state_targets[:, row].tolist():
                if target >= 0:
                    states.conv[target, layer.index] = history[step + 1 : step + shape.conv_kernel].transpose(0, 1)
                    states.delta[target, layer.index] = state

    normed = results * torch.rsqrt(results.square().mean(-1, keepdim=True) + layer.norm.eps) * layer.norm.weight
    return (normed.flatten(1) * functional.silu(z)).to(projected.dtype)


def _unit(heads: Tensor) -> Tensor:
    return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + L2_EPS)
