"""The conformance checks' expected values, from formulas that no back end shares.

The CUDA and Neuron back ends inherit operations from the reference. Held to the reference, those would always pass.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from kvferry.kernels.contract import KVStore, Matrix, MatrixStack, StateStore
from kvferry.kernels.operands import L2_EPS, Activation, AttentionLayer, Batch, Clamp, DeltaLayer, Norm, Routing
from kvferry.kernels.reference.backend import DenseMatrix, ReferenceBackend

FORMULAS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": lambda x: x * x.sigmoid(),
    "gelu": lambda x: x / 2 * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: x.clamp(min=0),
}


class Oracle(ReferenceBackend):
    """In float32 on the CPU. Its store, attention and sampling are the reference's, which other back ends rewrite."""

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
        assert isinstance(table, DenseMatrix)
        result = torch.zeros(batch.rows, table.inputs)
        for row, number in enumerate((batch.positions if by_position else batch.token_ids).tolist()):
            if number + offset in range(table.outputs):
                result[row] = scale * table.weight[number + offset]
        return _plus(result, add_to)

    def norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        normalize = functional.layer_norm if norm.centered else functional.rms_norm
        normalized = normalize(x, x.shape[-1:], norm.weight, eps=norm.eps)
        return _plus(_plus(normalized, norm.bias), add_to)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        activation: Activation | None = None,
        soft_cap: float | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(matrix, DenseMatrix)
        parts = (x @ matrix.weight.T + matrix.bias).unflatten(1, (-1, matrix.outputs))  # [row, gate|up, output]
        result = FORMULAS[activation](parts[:, 0]) * parts[:, 1:].prod(1)
        return _plus((result / soft_cap).tanh() * soft_cap if soft_cap else result, add_to)

    def rotate_and_cache(self, qkv: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        shape = store.shape
        heads = qkv.unflatten(1, (-1, shape.head_dim))

        def prepared(part: Tensor, norm: Norm | None) -> Tensor:
            part = self.norm(part, norm) if norm else part
            return part if layer.rotary is None else _rotated(part, layer.rotary[batch.positions.tolist()])

        if not layer.shared_kv:
            keys, values = heads[:, layer.heads :].chunk(2, dim=1)
            keys, values = (
                prepared(keys, layer.key_norm),
                self.norm(values, layer.value_norm) if layer.value_norm else values,
            )
            store.write(layer.index, keys, values, batch.slots(layer.group, shape.block_size))
        return prepared(heads[:, : layer.heads], layer.query_norm).flatten(1)

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        up: MatrixStack,
        down: MatrixStack,
        routing: Routing,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """Every expert runs on every row. One that `top_k` others beat has no weight."""
        own, other, count = scores[:, :, None], scores[:, None], scores.shape[1]
        beaten = (other > own) | ((other == own) & torch.ones(count, count, dtype=torch.bool).tril(-1))
        weights = scores.softmax(1) * (beaten.sum(2) < routing.top_k)
        if routing.renormalize:
            weights /= weights.sum(1, keepdim=True)
        if routing.scales is not None:
            weights *= routing.scales
        results = [
            self.linear(_inner(x, first, routing.activation), second)
            for first, second in zip(up.matrices, down.matrices, strict=True)
        ]
        return _plus(torch.einsum("re,erh->rh", weights, torch.stack(results)), add_to)

    def delta_net(self, projected: Tensor, states: StateStore, layer: DeltaLayer, batch: Batch) -> Tensor:
        """Each row multiplies the state by decay * (I - strength * k k'), and adds strength * k v'."""
        assert batch.state_sources is not None and batch.state_targets is not None
        shape, results = states.shape, []
        widths, share = shape.projected_widths, shape.values_per_key
        # Where each of the store's convolution channels lies in q|k|v.
        numbers = torch.arange(sum(widths[:3])).split(widths[:3])
        channels = torch.cat([each.view(shape.key_heads, -1) for each in numbers], 1)
        window = torch.zeros(shape.conv_kernel, channels.numel())
        for row, sequence in enumerate(batch.sequence_of_row.tolist()):
            if row == batch.starts[sequence]:
                source = int(batch.state_sources[sequence])
                window[1:, channels] = states.conv[source, layer.index].transpose(0, 1) * (source >= 0)
                state = states.delta[source, layer.index].flatten(0, 1) * (source >= 0)
            window = torch.cat([window[1:], projected[row, None, : channels.numel()]])
            q, k, v = FORMULAS["silu"]((window * layer.conv).sum(0)).split(widths[:3])
            z, b, a = projected[row].split(widths)[3:]
            q, k = (each.view(-1, shape.key_dim, 1).repeat_interleave(share, 0) for each in (q, k))
            q, k = (each / (each.mT @ each + L2_EPS).sqrt() for each in (q, k))
            decay = (1 + (a + layer.decay_bias).exp()).pow(-layer.decay_rate)[:, None, None]
            written = b.sigmoid()[:, None, None] * k
            state = decay * (state - written @ (k.mT @ state)) + written @ v.view(-1, 1, shape.value_dim)
            read = q.mT @ state / math.sqrt(shape.key_dim)
            results.append(self.norm(read, layer.norm).flatten() * FORMULAS["silu"](z))
            for target in set(batch.state_targets[:, row].tolist()) - {-1}:
                states.conv[target, layer.index] = window[1:, channels].transpose(0, 1)
                states.delta[target, layer.index] = state.unflatten(0, (-1, share))
        return torch.stack(results)

    def multiply(self, x: Tensor, by: Tensor | float, *, sigmoid: bool = False, add_to: Tensor | None = None) -> Tensor:
        return _plus(x / (1 + math.e**-by) if sigmoid else x * by, add_to)


def _inner(x: Tensor, up: Matrix, activation: Activation | Clamp) -> Tensor:
    assert isinstance(up, DenseMatrix)
    gate, other = (x @ up.weight.T + up.bias).chunk(2, dim=1)
    if not isinstance(activation, Clamp):
        return FORMULAS[activation](gate) * other
    limit, alpha = activation
    return FORMULAS["silu"](alpha * gate.clamp(max=limit)) / alpha * (other + 1).clamp(1 - limit, 1 + limit)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    """The two halves of a head's start are the real and imaginary parts of the numbers that each angle turns."""
    half = angles.shape[-1]
    turns = torch.complex(angles[:, None, 0], angles[:, None, 1])
    turned = torch.complex(heads[..., :half], heads[..., half : 2 * half]) * turns
    return torch.cat([turned.real, turned.imag, heads[..., 2 * half :]], -1)


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other
