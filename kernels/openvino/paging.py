"""The inputs of a step's graph, and the paged-attention operation that takes them."""

from typing import Any

import numpy as np

from kvferry.kernels.openvino.library import Model, Node, ops, ov, parameter
from kvferry.kernels.openvino.store import OpenVinoStore
from kvferry.kernels.operands import AttentionLayer, Batch, Ints

KINDS = ("keys", "values")
# Of the operation's inputs from the 14th on, we use only the sinks. Each is off when 0 or empty.
_ZERO, _NO_INTS, _NO_FLOATS = np.int32(0), np.zeros(0, np.int32), np.zeros(0, np.float32)
_BEFORE_SINKS = (
    *(_NO_INTS, _NO_INTS, _NO_INTS, _NO_FLOATS),  # score aggregation, cache rotation
    *(_NO_FLOATS, _ZERO, _ZERO),  # sparse attention
)
_AFTER_SINKS = (
    *(_ZERO, _NO_INTS, _NO_INTS, _NO_INTS),  # eviction
    *(_NO_INTS, np.zeros(0, np.uint8), _NO_INTS),  # token types, tree masks
)


class Inputs:
    """Makes each input when it is first asked for."""

    def __init__(self) -> None:
        self.parameters: dict[str, Any] = {}

    def get(self, name: str, kind: Any = ov.Type.i32, shape: tuple[int, ...] = (-1,)) -> Node:
        if name not in self.parameters:
            self.parameters[name] = parameter(name, kind, *shape)
        return self.parameters[name].output(0)

    def attend(self, queries: Node, keys: Node, values: Node, layer: AttentionLayer) -> Node:
        """Stores the keys and values, too. All are [rows, heads * dim]."""
        sinks = np.zeros((0, 0, 0, 0), np.float32) if layer.sinks is None else layer.sinks.numpy().reshape(1, -1, 1, 1)
        arguments = [
            *(queries, keys, values),
            *(self.get(f"{kind}.{layer.index}", ov.Type.dynamic, (-1,) * 4) for kind in KINDS),
            *map(self.get, ("cached", "starts", f"pages.{layer.group}", "page_starts")),
            *map(_constant, (np.float32(layer.scale), np.int32(layer.window or 0), _NO_FLOATS)),  # no ALiBi slopes
            self.get("longest", shape=()),
            *map(_constant, (*_BEFORE_SINKS, sinks, *_AFTER_SINKS)),
        ]
        return ov.op._PagedAttentionExtension(arguments).output(0)


def describe_heads(model: Model, kv_heads: int, head_dim: int) -> None:
    """The compiler shapes the caches by these notes, which a saved graph doesn't keep."""
    for node in model.get_ops():
        if node.get_type_name() == "PagedAttentionExtension":
            for kind in "kv":
                node.rt_info[f"num_{kind}_heads"], node.rt_info[f"{kind}_head_size"] = kv_heads, head_dim


def values_of(batch: Batch, store: OpenVinoStore) -> dict[str, Ints]:
    """Of the inputs that say where each sequence lies."""
    blocks = np.where(batch.tables < 0, np.int32(store.num_blocks), batch.tables)
    pages = blocks[..., None] * store.pages_per_block + np.arange(store.pages_per_block, dtype=np.int32)
    return {
        "cached": batch.positions[batch.starts[:-1]],
        "starts": batch.starts,
        "page_starts": np.arange(len(batch.starts), dtype=np.int32) * pages[0, 0].size,
        "longest": np.array(batch.positions.max() + 1, np.int32),
    } | {f"pages.{group}": table.reshape(-1) for group, table in enumerate(pages)}


def _constant(value: Any) -> Node:
    return ops.constant(np.asarray(value)).output(0)
