"""The conformance checks' expected values, from formulas that no back end shares.

The CUDA and Neuron back ends inherit operations from the reference. Held to the reference, those would always pass.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from kvferry.kernels.contract import KVStore, Matrix
from kvferry.kernels.operands import Activation, AttentionLayer, Batch, Norm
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

        keys = prepared(heads[:, layer.heads : -shape.kv_heads], layer.key_norm)
        store.write(layer.index, keys, heads[:, -shape.kv_heads :], batch.slots(layer.group, shape.block_size))
        return prepared(heads[:, : layer.heads], layer.query_norm).flatten(1)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    """A head's two halves are the real and imaginary parts of the numbers that each angle turns."""
    half = heads.shape[-1] // 2
    turns = torch.complex(angles[:, None, 0], angles[:, None, 1])
    turned = torch.complex(heads[..., :half], heads[..., half:]) * turns
    return torch.cat([turned.real, turned.imag], -1)


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other
