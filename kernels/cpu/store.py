"""The CPU's KV store, and how generated code finds its way in it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from kvferry.kernels.contract import KVStore
from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import CACHE_LINE, I32, Pointer, Value
from kvferry.kernels.cpu.program import Argument, OperationCode, T, read_record
from kvferry.kernels.operands import UNIT, AttentionLayer, KVShape
from kvferry.kernels.pages import zeroed


class LayerArguments(NamedTuple, Generic[T]):
    """The first arguments of an operation on one layer of the store."""

    keys: T
    values: T
    head_stride: T
    units_per_block: T
    layer_group: T
    kv_heads: T
    heads_per_kv: T


class CpuStore(KVStore):
    """[layer, k|v, kv_head, block, unit], where a unit's keys are [dim, 16 tokens] and its values [16 tokens, dim].

    Both halves of attention then run along whole vectors, and a head's neighbouring blocks are one stream.
    """

    def __init__(self, shape: KVShape, num_blocks: int) -> None:
        super().__init__(shape, num_blocks)
        size = (shape.layers, 2, shape.kv_heads, num_blocks, shape.block_size // UNIT, UNIT * shape.head_dim)
        # The slack lets attention read a whole vector at the end of the last row.
        data = zeroed((math.prod(size) + CACHE_LINE,), shape.dtype, huge_pages=True)[:-CACHE_LINE].view(size)
        self._data = data
        # Both views are [block, layer, unit, token, kv_head, dim].
        self._keys = data[:, 0].unflatten(-1, (shape.head_dim, UNIT)).permute(2, 0, 3, 5, 1, 4)
        self._values = data[:, 1].unflatten(-1, (UNIT, shape.head_dim)).permute(2, 0, 3, 4, 1, 5)

    def write(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        places = (slots // self.shape.block_size, layer, slots % self.shape.block_size // UNIT, slots % UNIT)
        self._keys[places] = keys.to(self.shape.dtype)
        self._values[places] = values.to(self.shape.dtype)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        raw = self._data.view(torch.uint8).numpy()  # numpy: torch's threads would spin on our cores afterwards
        raw[:, :, :, list(targets)] = raw[:, :, :, list(sources)]

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        result = torch.empty(len(blocks), *self.shape.portable, dtype=self.shape.dtype)
        for ours, theirs in self._pairs(blocks, result):
            theirs[...] = ours
        return result

    def import_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        for ours, theirs in self._pairs(blocks, data.to(self.shape.dtype)):
            ours[...] = theirs

    def _pairs(self, blocks: Sequence[int], portable: Tensor) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Matching views, a block at a time so that its keys are transposed in the processor's cache."""
        bits = torch.int32 if self.shape.dtype == torch.float32 else torch.int16
        halves = portable.unflatten(3, (-1, UNIT)).unbind(2)
        for stored, given in zip((self._keys, self._values), halves, strict=True):
            ours = stored.view(bits).numpy()
            yield from zip((ours[block] for block in blocks), given.view(bits).numpy(), strict=True)

    def arguments(self, layer: AttentionLayer) -> LayerArguments[Argument]:
        keys, values = self._data[layer.index]
        heads, units = self.shape.kv_heads, self.shape.block_size // UNIT
        return LayerArguments(keys, values, keys.stride(0), units, layer.group, heads, layer.heads // heads)


class Span:
    """What one item of an operation on the store covers: one KV head, for a few rows of one sequence."""

    def __init__(self, code: OperationCode, dim: int, dtype: torch.dtype) -> None:
        step = code.step
        self.layer: LayerArguments[Value] = read_record(code.record, LayerArguments._fields, LayerArguments)
        self.more_arguments = code.record + 8 * len(self.layer)
        # Head by head, so that a thread's next item reads the pages that its last one did.
        self.kv_head, span = code.item // step.spans, code.item % step.spans
        starts = step.span_starts.as_pointer(I32)
        self.first_row, self.end_row = starts[span], starts[span + 1]
        self.positions = step.positions.as_pointer(I32)
        sequence = step.sequence_of_row.as_pointer(I32)[self.first_row]
        self._table = (
            step.tables.as_pointer(I32) + (self.layer.layer_group * step.sequences + sequence) * step.table_width
        )
        self._unit_size = UNIT * dim
        self.keys: Pointer = (
            self.layer.keys.as_pointer(numerics.stored_as(dtype)) + self.kv_head * self.layer.head_stride
        )
        self.values = self.layer.values.as_pointer(numerics.stored_as(dtype)) + self.kv_head * self.layer.head_stride

    def offset(self, unit: Value) -> Value:
        """Where the sequence's `unit`th 16 tokens lie, from `keys` or `values`."""
        per_block = self.layer.units_per_block
        block: Value = self._table[unit // per_block]
        return (block * per_block + unit % per_block) * self._unit_size
