"""A KV store that stays on the XLA device. Block numbers are data, never part of a graph, so nothing recompiles."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch_xla
from torch import Tensor

from kvferry.kernels.contract import KVStore
from kvferry.kernels.neuron.buckets import SCRATCH, fit
from kvferry.kernels.neuron.program import Program
from kvferry.kernels.operands import KVShape

BLOCKS_AT_ONCE = [1, 8]
Operation = Callable[..., list[Tensor]]  # it takes the store, block numbers, and any further tensor


class XlaStore(KVStore):
    def __init__(self, shape: KVShape, num_blocks: int, device: torch.device) -> None:
        super().__init__(shape, num_blocks)
        self._device = device
        # Each layer's keys, then its values: [1 + block, token, kv_head, dim]. Uploaded: a fill would be a compile.
        zeros = torch.zeros(1 + num_blocks, *shape.portable[2:], dtype=shape.dtype)
        self.pages = [zeros.to(device) for _ in range(2 * shape.layers)]
        self._programs: dict[tuple[Operation, int], Program] = {}
        self._is_pending = False  # a write outside a compiled step has yet to run

    def write(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Slots that are on the device already are those of a padded pass, which count the scratch block."""
        if slots.is_cpu:
            slots = (slots + self.shape.block_size).int().to(self._device)
            self._is_pending = True
        for index, rows in enumerate((keys, values), 2 * layer):
            pages = self.pages[index]
            self.pages[index] = pages.flatten(0, 1).index_put((slots,), rows.to(pages.dtype)).view(pages.shape)

    def read(self, layer: int, tables: Tensor) -> list[Tensor]:
        """Keys and values, [sequence, token, kv_head, dim]."""
        size = (len(tables), -1, self.shape.kv_heads, self.shape.head_dim)
        return [pages.index_select(0, tables.flatten()).view(size) for pages in self.pages[2 * layer : 2 * layer + 2]]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for part, size in _parts(len(sources)):
            self._run(XlaStore._copy, _padded(sources[part], size), _padded(targets[part], size))

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        data = torch.empty(len(blocks), *self.shape.portable, dtype=self.shape.dtype)
        for part, size in _parts(len(blocks)):
            data[part] = self._run(XlaStore._export, _padded(blocks[part], size))[0][: len(blocks[part])]
        return data

    def import_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        for part, size in _parts(len(blocks)):
            padded = torch.zeros(size, *self.shape.portable, dtype=self.shape.dtype)
            padded[: len(blocks[part])] = data[part]
            self._run(XlaStore._import, _padded(blocks[part], size), padded)

    def compile_jobs(self) -> list[Callable[[], object]]:
        jobs: list[Callable[[], object]] = []
        for size in BLOCKS_AT_ONCE:
            blocks, data = _padded([], size), torch.empty(size, *self.shape.portable, dtype=self.shape.dtype)
            jobs.append(partial(self._program, XlaStore._copy, blocks, blocks))
            jobs.append(partial(self._program, XlaStore._export, blocks))
            jobs.append(partial(self._program, XlaStore._import, blocks, data))
        return jobs

    def _run(self, operation: Operation, *arguments: Tensor) -> list[Tensor]:
        if self._is_pending:  # a compiled graph takes only computed inputs
            torch_xla.sync(wait=True)
            self._is_pending = False
        return self._program(operation, *arguments)(*arguments)

    def _program(self, operation: Operation, *examples: Tensor) -> Program:
        key = (operation, len(examples[0]))
        if key not in self._programs:
            self._programs[key] = Program(partial(operation, self), examples, self._device, [self.pages])
        return self._programs[key]

    def _copy(self, sources: Tensor, targets: Tensor) -> list[Tensor]:
        self.pages[:] = [pages.index_put((targets,), pages.index_select(0, sources)) for pages in self.pages]
        return []

    def _export(self, blocks: Tensor) -> list[Tensor]:
        return [torch.stack([pages.index_select(0, blocks) for pages in self.pages], 1).view(-1, *self.shape.portable)]

    def _import(self, blocks: Tensor, data: Tensor) -> list[Tensor]:
        parts = data.flatten(1, 2).unbind(1)
        self.pages[:] = [pages.index_put((blocks,), part) for pages, part in zip(self.pages, parts, strict=True)]
        return []


def _parts(count: int) -> Iterator[tuple[slice, int]]:
    most = BLOCKS_AT_ONCE[-1]
    for start in range(0, count, most):
        yield slice(start, start + most), fit(BLOCKS_AT_ONCE, min(most, count - start))


def _padded(blocks: Sequence[int], size: int) -> Tensor:
    return torch.tensor([block + 1 for block in blocks] + [SCRATCH] * (size - len(blocks)), dtype=torch.int32)
