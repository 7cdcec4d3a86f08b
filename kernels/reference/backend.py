"""The reference's matrix products, attention and small operations."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from kvferry.kernels.collective import ALONE, Rendezvous, TorchCollective
from kvferry.kernels.contract import (
    AttentionKernel,
    KVStore,
    Matrix,
    MatrixStack,
    PackedShape,
    Placement,
    QuantizingBackend,
    StateStore,
)
from kvferry.kernels.operands import (
    GROUP,
    Activation,
    AttentionLayer,
    Batch,
    Clamp,
    DeltaLayer,
    Draw,
    KVShape,
    Norm,
    Routing,
)
from kvferry.kernels.packing import Packing, Use
from kvferry.kernels.quantization import Rounded, quantize
from kvferry.kernels.reference.adapters import add_updates
from kvferry.kernels.reference.delta_net import delta_net
from kvferry.kernels.reference.draw import draw_token
from kvferry.kernels.reference.packed import PackedMatrix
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


class QuantizedMatrix(Matrix):
    """Its weights are converted back to floats for each product."""

    def __init__(
        self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, bits: int, device: torch.device
    ) -> None:
        super().__init__(outputs, inputs, dtype, gated)
        self.bits, size = bits, (outputs * (1 + gated), -(-inputs // GROUP))
        self._levels = torch.zeros(*size, GROUP * bits // 8, dtype=torch.int8, device=device)
        self._factors = torch.zeros(*size, 1 if bits == 8 else 2, dtype=torch.bfloat16, device=device)
        self.bias = torch.zeros(size[0], dtype=dtype, device=device)

    @property
    def weight(self) -> Tensor:
        levels = self._levels if self.bits == 8 else torch.cat([self._levels & 15, self._levels >> 4 & 15], -1)
        return Rounded(levels.float(), *self._factors.float().split(1, -1)).weights(self.inputs).to(self.dtype)

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        levels, scales, lows = quantize(rows.to(self.dtype), self.bits)
        own, numbers = slice(part * self.outputs + first, part * self.outputs + first + len(rows)), levels.char()
        self._levels[own] = numbers if lows is None else numbers[..., : GROUP // 2] | numbers[..., GROUP // 2 :] << 4
        self._factors[own] = scales if lows is None else torch.cat([scales, lows], -1)

    def fill_bias(self, first: int, values: Tensor, part: int = 0) -> None:
        self.bias.narrow(0, part * self.outputs + first, len(values)).copy_(values)


class ReferenceAttention(AttentionKernel):
    """Paged attention by gathering each sequence's blocks."""

    def __call__(self, queries: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        assert isinstance(store, ReferenceStore)
        shape, device = store.shape, queries.device
        result = torch.empty_like(queries)
        for sequence, (start, end) in enumerate(zip(batch.starts[:-1], batch.starts[1:], strict=True)):
            positions = torch.from_numpy(batch.positions[start:end]).to(device)
            first = max(0, int(batch.positions[start]) - layer.window + 1) if layer.window else 0
            seen = torch.arange(first, int(batch.positions[end - 1]) + 1, device=device)
            blocks = torch.from_numpy(batch.tables[layer.group, sequence]).to(device)[seen // shape.block_size]
            keys, values = store.read(layer.index, blocks, seen % shape.block_size)

            grouped = queries[start:end].float().view(end - start, shape.kv_heads, -1, shape.head_dim)
            scores = torch.einsum("qhgd,thd->hgqt", grouped, keys) * layer.scale
            if layer.soft_cap:
                scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
            age = positions[:, None] - seen
            hidden = (age < 0) | (age >= layer.window) if layer.window else age < 0
            scores = scores.masked_fill(hidden, -torch.inf)
            weights = scores.softmax(-1)
            if layer.sinks is not None:
                weights *= torch.sigmoid(
                    scores.logsumexp(-1, keepdim=True) - layer.sinks.view(shape.kv_heads, -1, 1, 1)
                )
            result[start:end] = torch.einsum("hgqt,thd->qhgd", weights, values).flatten(1)
        return result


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

    def keeps_packed(self, packing: Packing, dtype: torch.dtype, use: Use) -> bool:
        return True

    def new_packed_matrix(self, shape: PackedShape) -> Matrix:
        return PackedMatrix(shape, self.device)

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
        assert isinstance(table, DenseMatrix | QuantizedMatrix | PackedMatrix)
        ids = (self._positions(batch) if by_position else self._token_ids(batch)) + offset
        inside = (ids >= 0) & (ids < table.outputs)
        rows = table.rows(ids * inside) if isinstance(table, PackedMatrix) else table.weight[ids * inside]
        return _deliver(rows * inside[:, None] * scale, add_to)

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
        return _deliver(activate(_product(x, matrix), matrix.gated, activation, soft_cap), add_to)

    def adapted_linear(
        self,
        x: Tensor,
        matrix: Matrix,
        batch: Batch,
        *,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        assert matrix.adapters
        parts = add_updates(_product(x, matrix), x, matrix.adapters, batch)
        return _deliver(activate(parts, matrix.gated, activation, None), add_to)

    def rotate_and_cache(self, qkv: Tensor, store: KVStore, layer: AttentionLayer, batch: Batch) -> Tensor:
        shape = store.shape
        heads = qkv.view(batch.rows, -1, shape.head_dim)
        angles = None if layer.rotary is None else layer.rotary[self._positions(batch)]
        if layer.shared_kv:
            queries = self.norm(heads, layer.query_norm) if layer.query_norm else heads
            return torch.flatten(_rotate(queries, angles), 1).contiguous()
        # Not `split`: as torch-neuronx sets XLA up, it gives wrong values along any dimension but the first.
        queries, keys, values = heads.tensor_split([layer.heads, layer.heads + shape.kv_heads], dim=1)
        if layer.query_norm and layer.key_norm:
            queries, keys = self.norm(queries, layer.query_norm), self.norm(keys, layer.key_norm)
        queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        if layer.value_norm:
            values = self.norm(values, layer.value_norm)
        store.write(layer.index, keys, values, self._slots(batch, layer.group, shape.block_size))
        return torch.flatten(queries, 1).contiguous()

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        up: MatrixStack,
        down: MatrixStack,
        routing: Routing,
        add_to: Tensor | None = None,
    ) -> Tensor:
        chosen, weights = route(scores, routing)
        total = torch.zeros(len(x), down.matrices[0].outputs, device=x.device)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            inner = activate_expert(_product(x[rows], up.matrices[expert]), routing.activation)
            total[rows] += _product(inner, down.matrices[expert]) * weights[rows, places, None]
        return _deliver(total.to(x.dtype), add_to)

    def delta_net(self, projected: Tensor, states: StateStore, layer: DeltaLayer, batch: Batch) -> Tensor:
        return delta_net(projected, states, layer, batch)

    def multiply(self, x: Tensor, by: Tensor | float, *, sigmoid: bool = False, add_to: Tensor | None = None) -> Tensor:
        return _deliver(x * (by.sigmoid() if sigmoid and isinstance(by, Tensor) else by), add_to)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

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


def route(scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts and their float32 weights, both [rows, top_k]."""
    ordered, order = scores.float().sort(dim=-1, descending=True, stable=True)
    chosen = order[:, : routing.top_k]
    weights = (ordered[:, : routing.top_k] if routing.renormalize else ordered).softmax(-1)[:, : routing.top_k]
    return chosen, weights if routing.scales is None else weights * routing.scales[chosen]


def activate_expert(parts: Tensor, activation: Activation | Clamp) -> Tensor:
    """From [rows, gate|up]."""
    if not isinstance(activation, Clamp):
        return activate(parts, True, activation, None)
    (gate, up), (limit, alpha) = parts.tensor_split(2, dim=1), activation
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


def _product(x: Tensor, matrix: Matrix) -> Tensor:
    assert isinstance(matrix, DenseMatrix | QuantizedMatrix | PackedMatrix)
    return functional.linear(x, matrix.weight, matrix.bias)


def _deliver(result: Tensor, add_to: Tensor | None) -> Tensor:
    return result if add_to is None else add_to.add_(result)


def _rotate(heads: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return heads
    cos, sin = angles[:, None].unbind(2)
    pairs = angles.shape[-1]
    cuts = [pairs, 2 * pairs] if 2 * pairs < heads.shape[-1] else [pairs]
    low, high, *still = heads.float().tensor_split(cuts, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, *still], dim=-1).to(heads.dtype)
