"""Turns plans into the batches that kernels take. It keeps the block tables of the decode batch between steps."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from kvferry.engine.cache.layout import HOLE, CacheLayout
from kvferry.engine.plan import ChunkState, Decodes, Plan
from kvferry.kernels.adapters import NO_ADAPTER
from kvferry.kernels.contract import Backend
from kvferry.kernels.operands import Batch, Ints


class BatchBuilder:
    def __init__(self, layout: CacheLayout, size: int, has_adapters: bool = False) -> None:
        """`size` is that of the decode batch."""
        self._layout = layout
        self._tables = np.full((len(layout.groups), size, 0), HOLE, np.int32)  # it widens as sequences grow
        self._adapter_slots = np.full(size, NO_ADAPTER, np.int32) if has_adapters else None

    def build(self, plan: Plan, carried: Tensor | None) -> Batch:
        """The decodes' rows come first, then the chunks'."""
        decodes, chunks = plan.decodes or Decodes([], [], [], [], [], []), plan.chunks
        self._update(decodes)
        count, token_ids, positions = len(decodes.numbers), decodes.token_ids[:], decodes.positions[:]
        needed = self._layout.blocks_for(max(positions, default=-1) + 1)
        width = max([needed, *(len(table) for chunk in chunks for table in chunk.tables)])
        tables = np.full((len(self._tables), count + len(chunks), width), HOLE, np.int32)
        tables[:, :count, :needed] = self._tables[:, decodes.numbers, :needed]
        for sequence, chunk in enumerate(chunks, count):
            token_ids += chunk.token_ids
            positions += range(chunk.start, chunk.start + len(chunk.token_ids))
            for group, table in enumerate(chunk.tables):
                tables[group, sequence, : len(table)] = table
        starts = [*range(count), *accumulate((len(chunk.token_ids) for chunk in chunks), initial=count)]
        rows = np.array(token_ids, np.int32), np.array(positions, np.int32), np.array(starts, np.int32)
        adapters = None
        if self._adapter_slots is not None:
            of_chunks = np.array([chunk.adapter_slot for chunk in chunks], np.int32)
            adapters = np.concatenate([self._adapter_slots[decodes.numbers], of_chunks])
        states = decodes.states + [chunk.state for chunk in chunks if chunk.state]
        sources, targets = _slots(states, starts, positions) if states else (None, None)
        return Batch(*rows, tables, carried, sources, targets, adapters)

    def _update(self, decodes: Decodes) -> None:
        for joined in decodes.joined:
            self._widen(max(map(len, joined.tables)))
            self._tables[:, joined.number] = HOLE
            if self._adapter_slots is not None:
                self._adapter_slots[joined.number] = joined.adapter_slot
            for group, table in enumerate(joined.tables):
                self._tables[group, joined.number, : len(table)] = table
        for group, number, place, block in decodes.changes:
            self._widen(place + 1)
            self._tables[group, number, place] = block

    def _widen(self, blocks: int) -> None:
        if blocks > self._tables.shape[2]:
            more = 2 * blocks - self._tables.shape[2]
            self._tables = np.pad(self._tables, ((0, 0), (0, 0), (0, more)), constant_values=HOLE)


def select_rows(backend: Backend, hidden: Tensor, rows: list[int]) -> Tensor:
    """`rows` ascend."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return hidden if len(rows) == len(hidden) else hidden[rows[0] : rows[-1] + 1]
    return hidden.index_select(0, backend.upload(torch.tensor(rows)))


def _slots(states: list[ChunkState], starts: list[int], positions: list[int]) -> tuple[Ints, Ints]:
    """The slot of recurrent state that each sequence starts from, and those that rows write."""
    targets = np.full((2, len(positions)), -1, np.int32)
    for state, first in zip(states, starts, strict=False):
        for end, slot in state.targets.items():
            targets[0, first + end - 1 - positions[first]] = slot
    return np.array([state.source for state in states], np.int32), targets
