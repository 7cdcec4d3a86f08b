"""One rank's cache memory: its KV stores, any store of recurrent state, their swap space, and the moves between."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray

from kvferry.engine.cache.keys import STATE
from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.cache.messages import Copy
from kvferry.engine.cache.spec import LayerGroups
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.models.shard import Shard
from kvferry.kernels.contract import SWAP_BYTES_AT_ONCE, Backend


def rank_share(copy: Copy, groups: LayerGroups, shard: Shard) -> Copy:
    """An import with only the heads that this rank holds. Its `source` is the first head that it has."""
    if copy.kind != "import":
        return copy
    heads = groups.state.heads if groups.state and copy.group == STATE else groups.specs[copy.group].kv_heads
    held = shard.kv_heads(heads).held
    first = held.start - copy.source
    return copy._replace(source=held.start, data=copy.data[..., first : first + len(held), :])


class RankStores:
    def __init__(self, resolved: ResolvedConfig, shard: Shard, backend: Backend, layout: CacheLayout) -> None:
        self._groups, self._shard = resolved.groups, shard
        self.kv = [backend.new_store(shape, layout.num_blocks) for shape in resolved.kv_shapes(shard)]
        self._swaps = [store.new_swap(layout.num_swap_blocks) for store in self.kv]
        self._store_of = {group: self._groups.store_of(group) for group in range(len(layout.groups))}
        shape = resolved.state_shape(shard)
        self.states = backend.new_state_store(shape, layout.num_slots) if shape else None
        self._state_swap = self.states.new_swap(layout.num_swap_slots) if self.states else None

    def move(self, copies: list[Copy]) -> None:
        """Blocks and slots are apart, so each kind keeps its own order."""
        blocks = (copy for copy in copies if copy.group != STATE)
        for _, alike in groupby(blocks, lambda copy: (copy.kind, self._store_of[copy.group])):
            self._move_blocks(list(alike))
        for copy in copies:
            if copy.group == STATE:
                self._move_state(copy)

    def export(self, blocks: list[int], group: int) -> NDArray[np.uint8]:
        """As bytes: they cross processes faster than a tensor does."""
        data = self.kv[self._store_of[group]].export_blocks(blocks)
        return data.view(torch.uint8).numpy()[..., self._exported_heads(self._groups.specs[group].kv_heads), :]

    def export_state(self, slot: int) -> NDArray[np.float32]:
        assert self.states and self._groups.state
        return self.states.export_slots([slot]).numpy()[0, :, self._exported_heads(self._groups.state.heads)]

    def _move_blocks(self, copies: Sequence[Copy]) -> None:
        (kind, *_), sources, targets, _, (group, *_) = map(list, zip(*copies, strict=True))
        store, swap = self.kv[self._store_of[group]], self._swaps[self._store_of[group]]
        if kind == "swap_out":
            return swap.swap_out(sources, targets)
        if kind == "swap_in":
            return swap.swap_in(sources, targets)
        most = max(1, SWAP_BYTES_AT_ONCE // store.shape.block_bytes)
        for part in (slice(start, start + most) for start in range(0, len(targets), most)):
            if kind == "copy":
                store.copy(sources[part], targets[part])
            else:
                own = np.stack([rank_share(copy, self._groups, self._shard).data for copy in copies[part]])
                store.import_blocks(targets[part], torch.from_numpy(own).view(store.shape.dtype))

    def _move_state(self, copy: Copy) -> None:
        assert self.states and self._state_swap and self._groups.state
        if copy.kind == "import":
            own = rank_share(copy, self._groups, self._shard).data[None]
            return self.states.import_slots([copy.target], torch.from_numpy(own))
        moves = {"copy": self.states.copy, "swap_out": self._state_swap.swap_out, "swap_in": self._state_swap.swap_in}
        moves[copy.kind]([copy.source], [copy.target])

    def _exported_heads(self, total: int) -> slice:
        """Of those that it holds. When several ranks hold the same head, the first exports it."""
        shard, span = self._shard, self._shard.kv_heads(total)
        is_repeated = shard.rank > 0 and replace(shard, rank=shard.rank - 1).kv_heads(total).own == span.own
        return slice(0) if is_repeated else span.own_part
