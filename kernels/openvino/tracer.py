"""A back end whose operations compute nothing: each adds its nodes to an OpenVINO graph."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.contract import AttentionKernel, KVStore, Matrix, MatrixStack
from kvferry.kernels.openvino.library import Model, Node, integers, ops, ov, shared
from kvferry.kernels.openvino.paging import Inputs
from kvferry.kernels.operands import Activation, AttentionLayer, Batch, Clamp, Norm, Routing
from kvferry.kernels.reference.backend import DenseMatrix, ReferenceBackend

ACTIVATIONS = {
    None: lambda x: x,
    "silu": ops.swish,
    "gelu": lambda x: ops.gelu(x, "erf"),
    "gelu_tanh": lambda x: ops.gelu(x, "tanh"),
    "relu": ops.relu,
}


@dataclass
class Value:
    """Stands where the contract has a tensor of activations. It is always float32."""

    node: Node
    # With queries: paged attention stores the keys and values itself, so they travel with them.
    keys: Node = None
    values: Node = None

    def float(self) -> "Value":
        return self


class Int8Matrix(DenseMatrix):
    """Each output has its own scale."""

    def __init__(self, outputs: int, inputs: int, gated: bool) -> None:
        super().__init__(outputs, inputs, torch.int8, gated, torch.device("cpu"))
        self.bias, self.scales = self.bias.float(), torch.ones(len(self.weight), 1)

    def fill(self, first: int, rows: Tensor, part: int = 0) -> None:
        scales = (rows.float().abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
        self.scales.narrow(0, part * self.outputs + first, len(rows)).copy_(scales)
        super().fill(first, (rows / scales).round(), part)


class _Attention(AttentionKernel):
    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def __call__(self, queries: Any, store: KVStore, layer: AttentionLayer, batch: Batch) -> Any:
        return Value(self._inputs.attend(queries.node, queries.keys, queries.values, layer))


class Tracer(ReferenceBackend):
    """The graph reads the batch and the store from its inputs, so those that are passed here give only shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs = Inputs()
        self.attention = _Attention(self.inputs)
        self._made: dict[tuple[int, int], Node] = {}  # by the id of what each was made from

    def given(self, name: str, width: int) -> Any:
        """An input of activations."""
        return Value(self.inputs.get(name, ov.Type.f32, (-1, width)))

    def finish(self, **results: Any) -> Model:
        for name, value in results.items():
            value.node.get_tensor().set_names({name})
        return ov.Model([value.node for value in results.values()], list(self.inputs.parameters.values()))

    def new_quantized_matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool, bits: int) -> Matrix:
        assert bits == 8
        return Int8Matrix(outputs, inputs, gated)

    def embed(
        self,
        table: Matrix,
        batch: Batch,
        *,
        by_position: bool = False,
        offset: int = 0,
        scale: float = 1.0,
        add_to: Any = None,
    ) -> Any:
        ids = ops.add(self.inputs.get("positions" if by_position else "token_ids"), np.int32(offset))
        nearest = ops.clamp(ids, 0, table.outputs - 1)
        factors = ops.select(ops.equal(ids, nearest), np.float32(scale), np.float32(0))
        rows = ops.gather(self._weight(table), nearest, np.int32(0))
        return _deliver(ops.multiply(rows, ops.unsqueeze(factors, integers(1))), add_to)

    def norm(self, x: Any, norm: Norm, add_to: Any = None) -> Any:
        return _deliver(_norm(x.node, norm), add_to)

    def linear(
        self,
        x: Any,
        matrix: Matrix,
        *,
        activation: Activation | None = None,
        soft_cap: float | None = None,
        add_to: Any = None,
    ) -> Any:
        y = ACTIVATIONS[activation](self._product(x.node, matrix, 0))
        if matrix.gated:
            y = ops.multiply(y, self._product(x.node, matrix, 1))
        if soft_cap:
            y = ops.multiply(ops.tanh(ops.divide(y, np.float32(soft_cap))), np.float32(soft_cap))
        return _deliver(y, add_to)

    def rotate_and_cache(self, qkv: Any, store: KVStore, layer: AttentionLayer, batch: Batch) -> Any:
        dim, heads = store.shape.head_dim, (layer.heads, store.shape.kv_heads, store.shape.kv_heads)
        *parts, values = ops.variadic_split(qkv.node, np.int32(1), integers(*(n * dim for n in heads))).outputs()
        for n, norm in enumerate((layer.query_norm, layer.key_norm)):
            x = ops.reshape(parts[n], integers(-1, heads[n], 1, dim), False)
            x = _norm(x, norm) if norm else x
            x = x if layer.rotary is None else self._rotate_start(x, layer.rotary, dim)
            parts[n] = ops.reshape(x, integers(-1, heads[n] * dim), False).output(0)
        return Value(parts[0], parts[1], values)

    def experts(
        self, x: Any, scores: Any, up: MatrixStack, down: MatrixStack, routing: Routing, add_to: Any = None
    ) -> Any:
        """Each expert gathers its own rows, of which it may have none. A choice is one of a row's `top_k` experts."""
        chosen, weights = _route(scores.node, routing)
        choices, results, places, first = ops.reshape(chosen, integers(-1), False), [], [], np.int32(0)
        for number, (up_proj, down_proj) in enumerate(zip(up.matrices, down.matrices, strict=True)):
            places.append(ops.squeeze(ops.non_zero(ops.equal(choices, np.int32(number)), "i32"), first))
            rows = ops.gather(x.node, ops.divide(places[-1], np.int32(routing.top_k)), first)
            inner = _gated(self._product(rows, up_proj, 0), self._product(rows, up_proj, 1), routing.activation)
            results.append(self._product(inner, down_proj, 0))
        order = ops.concat(places, 0)
        numbers = ops.range(first, ops.gather(ops.shape_of(choices, "i32"), first, first), np.int32(1), "i32")
        inverse = ops.scatter_update(order, order, numbers, first)
        by_row = ops.gather(ops.concat(results, 0), ops.reshape(inverse, integers(-1, routing.top_k), False), first)
        return _deliver(ops.reduce_sum(ops.multiply(by_row, ops.unsqueeze(weights, integers(2))), integers(1)), add_to)

    def multiply(self, x: Any, by: Any, *, sigmoid: bool = False, add_to: Any = None) -> Any:
        factor = by.node if isinstance(by, Value) else np.float32(by)
        return _deliver(ops.multiply(x.node, ops.sigmoid(factor) if sigmoid else factor), add_to)

    def _product(self, x: Node, matrix: Matrix, part: int) -> Node:
        assert isinstance(matrix, DenseMatrix)
        y = ops.matmul(x, self._weight(matrix, part), False, True)
        bias = matrix.bias.view(-1, 1, matrix.outputs)[part]
        return ops.add(y, bias.float().numpy()) if bias.any() else y

    def _weight(self, matrix: Matrix, part: int = 0) -> Node:
        """In the form that the compiler keeps small, and widens as it multiplies."""
        assert isinstance(matrix, DenseMatrix)
        if (key := (id(matrix), part)) not in self._made:
            rows = slice(part * matrix.outputs, (part + 1) * matrix.outputs)
            node = ov.op.Constant(shared(matrix.weight[rows]), shared_memory=True)
            node = node if matrix.dtype == torch.float32 else ops.convert(node, ov.Type.f32)
            if isinstance(matrix, Int8Matrix):
                node = ops.multiply(node, matrix.scales[rows].numpy())
            self._made[key] = node
        return self._made[key]

    def _rotate_start(self, x: Node, table: Tensor, dim: int) -> Node:
        if (turning := 2 * table.shape[2]) == dim:
            return self._rotate(x, table)
        start, rest = ops.variadic_split(x, np.int32(3), integers(turning, dim - turning)).outputs()
        return ops.concat([self._rotate(start, table), rest], 3)

    def _rotate(self, x: Node, table: Tensor) -> Node:
        """[rows, heads, 1, dim]. Spelled as in transformers, which the compiler fuses into one kernel."""
        half = table.shape[2]
        for n in range(2):
            if (id(table), n) not in self._made:
                every = ops.constant(table[:, n].contiguous().numpy())
                own = ops.gather(every, self.inputs.get("positions"), np.int32(0))
                self._made[id(table), n] = ops.reshape(ops.concat([own, own], 1), integers(-1, 1, 1, 2 * half), False)
        low, high = ops.variadic_split(x, np.int64(3), np.array([half, half], np.int64)).outputs()
        turned = ops.concat([ops.multiply(high, np.float32(-1)), low], -1)
        return ops.add(ops.multiply(x, self._made[id(table), 0]), ops.multiply(turned, self._made[id(table), 1]))


def _route(scores: Node, routing: Routing) -> tuple[Node, Node]:
    """Each row's experts and their weights, both [rows, top_k]."""
    best, chosen = ops.topk(scores, np.int32(routing.top_k), 1, "max", "value", "i32", stable=True).outputs()
    weights = ops.softmax(best, 1) if routing.renormalize else ops.gather_elements(ops.softmax(scores, 1), chosen, 1)
    if routing.scales is not None:
        weights = ops.multiply(weights, ops.gather(routing.scales.numpy(), chosen, np.int32(0)))
    return chosen, weights


def _gated(gate: Node, up: Node, activation: Activation | Clamp) -> Node:
    if not isinstance(activation, Clamp):
        return ops.multiply(ACTIVATIONS[activation](gate), up)
    limit, alpha = activation
    gate = ops.swish(ops.minimum(gate, np.float32(limit)), np.float32(alpha))
    return ops.multiply(gate, ops.add(ops.clamp(up, -limit, limit), np.float32(1)))


def _norm(x: Node, norm: Norm) -> Node:
    """Spelled so that the compiler fuses it."""
    if norm.centered:
        y = ops.mvn(x, integers(-1), True, norm.eps, "inside_sqrt")
    else:
        mean = ops.reduce_mean(ops.power(x, np.float32(2)), integers(-1), True)
        y = ops.multiply(x, ops.power(ops.sqrt(ops.add(mean, np.float32(norm.eps))), np.float32(-1)))
    y = ops.multiply(y, norm.weight.numpy())
    return y if norm.bias is None else ops.add(y, norm.bias.numpy())


def _deliver(y: Node, add_to: Value | None) -> Value:
    if add_to is None:
        return Value(y.output(0))
    add_to.node = ops.add(y, add_to.node).output(0)
    return add_to
