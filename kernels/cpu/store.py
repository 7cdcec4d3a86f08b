"""The CPU's KV store, and how generated code finds its way in it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from kvferry.kernels.contract import KVStore
from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import CACHE_LINE, F32, I8, I16, I32, Pointer, Value
from kvferry.kernels.cpu.program import Argument, OperationCode, T
from kvferry.kernels.operands import U8_HEADER, UNIT, AttentionLayer, KVShape
from kvferry.kernels.pages import zeroed
from kvferry.kernels.portable import SMALLEST_SCALE, recoded

Reader = Callable[[Value], Value]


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
    In uint8 a unit ends with its tokens' 16 scales and then their 16 zero points.
    """

    def __init__(self, shape: KVShape, num_blocks: int) -> None:
        super().__init__(shape, num_blocks)
        size = (shape.layers, 2, shape.kv_heads, num_blocks, shape.block_size // UNIT, UNIT * shape.width)
        # The slack lets attention read a whole vector at the end of the last row.
        data = zeroed((math.prod(size) + CACHE_LINE,), shape.dtype, huge_pages=True)[:-CACHE_LINE].view(size)
        self._data, dim = data, shape.head_dim
        # Each view is [block, layer, unit, token, kv_head, ...], in the order of `_fields`.
        keys, values = data[..., : UNIT * dim].unbind(1)
        self._views = [
            keys.unflatten(-1, (dim, UNIT)).permute(2, 0, 3, 5, 1, 4),
            values.unflatten(-1, (UNIT, dim)).permute(2, 0, 3, 4, 1, 5),
        ]
        if shape.dtype == torch.uint8:
            headers = data[..., UNIT * dim :].unflatten(-1, (2, UNIT, 4))
            self._views += [each.permute(2, 0, 3, 5, 1, 4, 6) for each in headers.unbind(1)]

    def write(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        places = (slots // self.shape.block_size, layer, slots % self.shape.block_size // UNIT, slots % UNIT)
        given = self._fields([recoded(each, self.shape.dtype) for each in (keys, values)])
        for view, field in zip(self._views, given, strict=True):
            view[places] = field

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        raw = self._data.view(torch.uint8).numpy()  # numpy: torch's threads would spin on our cores afterwards
        raw[:, :, :, list(targets)] = raw[:, :, :, list(sources)]

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        result = torch.empty(len(blocks), *self.shape.portable, dtype=self.shape.dtype)
        for ours, theirs in self._pairs(blocks, result):
            theirs[...] = ours
        return result

    def import_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        for ours, theirs in self._pairs(blocks, recoded(data, self.shape.dtype)):
            ours[...] = theirs

    def _fields(self, halves: Sequence[Tensor]) -> list[Tensor]:
        """Of portable keys and values: the numbers of each, then any header of each."""
        if self.shape.dtype != torch.uint8:
            return list(halves)
        headers = [half[..., :U8_HEADER].unflatten(-1, (2, 4)) for half in halves]
        return [*(half[..., U8_HEADER:] for half in halves), *headers]

    def _pairs(self, blocks: Sequence[int], portable: Tensor) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Matching views, a block at a time so that its keys are transposed in the processor's cache."""
        bits = {4: torch.int32, 2: torch.int16, 1: torch.uint8}[self.shape.dtype.itemsize]
        for stored, given in zip(self._views, self._fields(portable.unflatten(3, (-1, UNIT)).unbind(2)), strict=True):
            ours = stored.view(bits).numpy()
            yield from zip((ours[block] for block in blocks), given.view(bits).numpy(), strict=True)

    def arguments(self, layer: AttentionLayer) -> LayerArguments[Argument]:
        keys, values = self._data[layer.index]
        heads, units = self.shape.kv_heads, self.shape.block_size // UNIT
        return LayerArguments(keys, values, keys.stride(0), units, layer.group, heads, layer.heads // heads)


class Span:
    """What one item of an operation on the store covers: one KV head, for a few rows of one sequence."""

    def __init__(self, code: OperationCode, dim: int, dtype: torch.dtype) -> None:
        step, self.code, self.dim, self.dtype = code.step, code, dim, dtype
        self.layer = layer = code.read(LayerArguments[Value])
        # Head by head, so that a thread's next item reads the pages that its last one did.
        self.kv_head, span = code.item // step.spans, code.item % step.spans
        starts = step.span_starts.as_pointer(I32)
        self.first_row, self.end_row = starts[span], starts[span + 1]
        self.positions = step.positions.as_pointer(I32)
        sequence = step.sequence_of_row.as_pointer(I32)[self.first_row]
        self._table = step.tables.as_pointer(I32) + (layer.layer_group * step.sequences + sequence) * step.table_width
        self._unit_size = UNIT * (dim + U8_HEADER * (dtype == torch.uint8))
        self.keys = layer.keys.as_pointer(numerics.stored_as(dtype)) + self.kv_head * layer.head_stride
        self.values = layer.values.as_pointer(numerics.stored_as(dtype)) + self.kv_head * layer.head_stride

    def offset(self, unit: Value) -> Value:
        """Where the sequence's `unit`th 16 tokens lie, from `keys` or `values`."""
        per_block = self.layer.units_per_block
        block: Value = self._table[unit // per_block]
        return (block * per_block + unit % per_block) * self._unit_size

    def key_reader(self, unit: Pointer, first_token: Value | int) -> Reader:
        """Gives any one element of a vector of tokens."""
        header = self._header(unit) + first_token
        return lambda at: self._decoded((unit + first_token + at * UNIT).load(), lambda n: (header + n * UNIT).load())

    def value_reader(self, unit: Pointer, first: Value | int) -> Reader:
        """Gives a vector of the elements of any one token."""
        header = self._header(unit)
        return lambda token: self._decoded((unit + first + token * self.dim).load(), lambda n: header[token + n * UNIT])

    def write(self, position: Value, key: Pointer, value: Pointer) -> None:
        code, offset, token = self.code, self.offset(position // UNIT), position % UNIT
        keys, values = self.keys + offset, self.values + offset
        for at, mask, vector in self._encoded(value, values, token):
            (values + (token * self.dim + at)).store(vector, mask)
        row = code.stack(keys.element, self.dim + code.lanes)
        for at, _, vector in self._encoded(key, keys, token):
            (row + at).store(vector)
        with code.loop(0, self.dim) as at:
            keys[at * UNIT + token] = row[at].trunc(I16) if keys.element == I16 else row[at]

    def _encoded(self, x: Pointer, unit: Pointer, token: Value) -> Iterator[tuple[Value, Value | None, Value]]:
        """Loop over one head's vectors as they are stored, with their places and masks. Writes any header."""
        code = self.code
        if self.dtype != torch.uint8:
            for at, mask in code.vectors(self.dim):
                yield at, mask, numerics.narrow((x + at).load(mask), self.dtype)
            return
        lows, highs = (code.variable(code.spread(x[0])) for _ in range(2))
        for at, mask in code.vectors(self.dim):
            vector = (x + at).load() if mask is None else code.select(mask, (x + at).load(mask), x[0])
            lows.value, highs.value = code.min(vector, lows.value), code.max(vector, highs.value)
        lowest = lows.value.fold(code.min)
        scale, header = code.max((highs.value.fold(code.max) - lowest) / 255.0, SMALLEST_SCALE), self._header(unit)
        header[token], header[token + UNIT] = scale, lowest / scale * -1.0
        for at, mask in code.vectors(self.dim):
            levels = ((x + at).load(mask) - lowest) / scale + numerics.ROUNDER
            yield at, mask, levels.bitcast(I32).trunc(I8)

    def _decoded(self, stored: Value, header: Callable[[int], Value]) -> Value:
        if self.dtype != torch.uint8:
            return numerics.widen(stored, self.dtype)
        return (stored.uitofp(F32) - header(1)) * header(0)

    def _header(self, unit: Pointer) -> Pointer:
        return (unit + UNIT * self.dim).of(F32)
