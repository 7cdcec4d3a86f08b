"""The reference's matrix products and small operations."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from kvferry.kernels.collective import ALONE, Rendezvous, TorchCollective
from kvferry.kernels.contract import KVStore, Matrix, Placement, QuantizingBackend
from kvferry.kernels.operands import Activation, AttentionLayer, Batch, Draw, KVShape, Norm
from kvferry.kernels.reference.attention import ReferenceAttention
from kvferry.kernels.reference.draw import draw_token
from kvferry.kernels.reference.quantized import QuantizedMatrix
from kvferry.kernels.reference.store import ReferenceStore

ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class DenseMatrix(Matrix):
    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, device: torch.device) -> None:
        super().__init__(outputs, inputs, dtype, gated)
        self.weight = torch.zeros(outputs * (1 + gated), inputs, dtype=dtype, device=device)
        self.bias = torch.zeros(outputs * (1 + gated), dtype=dtype, device=device)

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        self.weight.narrow(0, part * self.outputs + first, len(rows)).copy_(rows)

    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        self.bias.narrow(0, part * self.outputs + first, len(values)).copy_(values)


class ReferenceBackend(QuantizingBackend):
    name = "reference"

    def __init__(self, device: str = "cpu", group: Rendezvous = ALONE) -> None:
        self.device = torch.device(device)
        self._collective = TorchCollective(group, self.device) if group.size > 1 else None
        self.attention = ReferenceAttention()

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def new_matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False) -> Matrix:
        return DenseMatrix(outputs, inputs, dtype, gated, self.device)

    def new_quantized_matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, bits: int) -> Matrix:
        return QuantizedMatrix(outputs, inputs, dtype, gated, bits, self.device)

    def new_store(self, shape: KVShape, num_blocks: int) -> KVStore:
        return ReferenceStore(shape, num_blocks, self.device)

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
        assert isinstance(table, DenseMatrix | QuantizedMatrix)
        ids = (self._positions(batch) if by_position else self._token_ids(batch)) + offset
        inside = (ids >= 0) & (ids < table.outputs)
        return _deliver(table.weight[ids * inside] * inside[:, None] * scale, add_to)

    def norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        y = x.float()
        if norm.centered:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        return _deliver((y if norm.bias is None else y + norm.bias).to(x.dtype), add_to)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        activation: Activation | None = None,
        soft_cap: float | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(matrix, DenseMatrix | QuantizedMatrix)
        parts = functional.linear(x, matrix.weight, matrix.bias)
        return _deliver(activate(parts, matrix.gated, activation, soft_cap), add_to)

    def rotate_and_cache(self, qkv: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        shape = store.shape
        heads = qkv.view(batch.rows, -1, shape.head_dim)
        # Not `split`: as torch-neuronx sets XLA up, it gives wrong values along any dimension but the first.
        queries, keys, values = heads.tensor_split([layer.heads, layer.heads + shape.kv_heads], dim=1)
        if layer.query_norm and layer.key_norm:
            queries, keys = self.norm(queries, layer.query_norm), self.norm(keys, layer.key_norm)
        if layer.rotary is not None:
            angles = layer.rotary[self._positions(batch)]
            queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        store.write(layer.index, keys, values, self._slots(batch, layer.group, shape.block_size))
        return torch.flatten(queries, 1).contiguous()

    def all_reduce(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        return self._collective.all_reduce(x, add_to) if self._collective else _deliver(x, add_to)

    def draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [draw_token(logits[draw.row], draw) for draw in draws]

    def _token_ids(self, batch: Batch) -> Tensor:
        return torch.from_numpy(batch.token_ids).to(self.device)

    def _positions(self, batch: Batch) -> Tensor:
        return torch.from_numpy(batch.positions).to(self.device)

    def _slots(self, batch: Batch, group: int, block_size: int) -> Tensor:
        return batch.slots(group, block_size)


def open_backend(placement: Placement) -> ReferenceBackend:
    if placement.threads or placement.group.size > 1:
        torch.set_num_threads(placement.thread_count)
    return ReferenceBackend("cpu", placement.group)


def activate(parts: Tensor, gated: bool, activation: Activation | None, soft_cap: float | None) -> Tensor:
    outputs = parts.shape[1] // (1 + gated)
    y = ACTIVATIONS[activation](parts[:, :outputs])
    if gated:
        y = y * parts[:, outputs:]
    return soft_cap * torch.tanh(y / soft_cap) if soft_cap else y


def _deliver(result: Tensor, add_to: Tensor | None) -> Tensor:
    return result if add_to is None else add_to.add_(result)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].unbind(2)
    low, high = heads.float().tensor_split(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)
