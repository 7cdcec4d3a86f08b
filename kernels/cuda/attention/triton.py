"""Gives our own attention kernels their grids and arguments."""

import math
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
from torch import Tensor

from kvferry.kernels.cuda.attention import kernels
from kvferry.kernels.cuda.attention.tiles import Heads, Phase, Tiles, load_table
from kvferry.kernels.cuda.attention.work_list import MOST_PARTS, Division
from kvferry.kernels.cuda.backend import PagedAttention
from kvferry.kernels.cuda.staging import Staged, Stager, aligned
from kvferry.kernels.cuda.store import Pages
from kvferry.kernels.operands import AttentionLayer
from kvferry.kernels.registry import INVARIANT, WORK_LISTS

NO_WINDOW = 1 << 30
PROGRAMS_PER_MULTIPROCESSOR = 4  # enough to hide the latency of the reads
INVARIANT_ROWS = 64  # of the one tile that serves both prefill and decode


class WorkList(NamedTuple):
    """On the device. See work_list.py."""

    items: Tensor  # the memory of both
    long: Tensor
    short: Tensor


class Call:
    """One layer's attention in one step."""

    def __init__(self, queries: Tensor, cache: Pages, layer: AttentionLayer, step: Staged, has_fp8: bool) -> None:
        self.layer, self.step, self.result = layer, step, torch.empty_like(queries)
        self._tensors = queries, *cache, self.result
        self._native = has_fp8 and cache.key_scales is not None
        _, self._page_size, self.kv_heads, dim = cache.keys.shape
        itemsize = max(queries.itemsize, cache.keys.itemsize)
        self.heads = Heads(layer.heads // self.kv_heads, dim, itemsize, bool(layer.soft_cap))

    def parts(self, *size: int) -> tuple[Tensor, Tensor]:
        """Room for partial results, and for their masses."""
        masses = self.result.new_empty(size, dtype=torch.float32)
        return masses.new_empty((*size, self.heads.dim)), masses

    def launch(
        self,
        grid: tuple[int, ...],
        tiles: Tiles,
        keys: str = "masked",
        parts: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
        work: Tensor | None = None,
    ) -> None:
        layer, step = self.layer, self.step
        table, cap = step.pages[layer.group], layer.soft_cap
        kernels.attend[grid](
            *self._tensors,
            *parts,
            work,
            layer.sinks,
            step.starts,
            step.lengths,
            table,
            table.stride(0),
            layer.window or NO_WINDOW,
            layer.scale / (cap or math.log(2)),
            (cap or 0) / math.log(2),
            KV_HEADS=self.kv_heads,
            SHARE=self.heads.share,
            DIM=self.heads.dim,
            PAGE=self._page_size,
            CAPPED=bool(cap),
            NATIVE=self._native,
            KEYS=keys,
            TILE_ROWS=tiles.rows,
            TILE_KEYS=tiles.keys,
            TILE_DIM=self.heads.tile_dim,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )


class TritonAttention(PagedAttention):
    def __init__(self, stager: Stager) -> None:
        super().__init__(stager)
        self.table = load_table(self.streams.card)
        self._lists: WeakKeyDictionary[Staged, dict[Division, WorkList]] = WeakKeyDictionary()

    def attend(self, queries: Tensor, cache: Pages, layer: AttentionLayer, step: Staged) -> Tensor:
        call = Call(queries, cache, layer, step, self.streams.has_fp8)
        if INVARIANT in self.speedups:
            return self._in_fixed_order(call)
        if WORK_LISTS in self.speedups:
            with self.speedups.or_without(WORK_LISTS):
                return self._decode(call, tuned=True) if step.is_decode else self._mixed(call)
        return self._decode(call, tuned=False) if step.is_decode else self._prefill(call)

    def before_replay(self, fixed: Staged, step: Staged) -> None:
        for division, work in self._lists.get(fixed, {}).items():
            work.items.copy_(self._upload(division, step, (len(work.long), len(work.short))).items)

    def _prefill(self, call: Call) -> Tensor:
        """Every sequence gets as many tiles as the longest."""
        call.step.refuse_graph("attention without work lists")
        tiles = self._tiles(call.heads, "prefill", tuned=False)
        pieces = triton.cdiv(call.step.most_rows * call.heads.share, tiles.rows)
        call.launch((pieces, call.kv_heads, call.step.sequences), tiles)
        return call.result

    def _decode(self, call: Call, tuned: bool) -> Tensor:
        heads, sequences = call.heads, call.step.sequences
        tiles = self._tiles(heads, "decode", tuned)
        pieces = min(MOST_PARTS, triton.cdiv(self._programs, sequences * call.kv_heads))
        grid = (pieces, call.kv_heads, sequences)
        if tuned and pieces == 1:  # the sequences alone keep the GPU busy
            call.launch(grid, tiles)
            return call.result
        parts = call.parts(sequences, call.layer.heads, pieces)
        call.launch(grid, tiles, parts=parts)
        kernels.merge[(sequences * call.layer.heads,)](
            *parts, call.result, pieces, DIM=heads.dim, TILE_PARTS=MOST_PARTS, TILE_DIM=heads.tile_dim
        )
        return call.result

    def _mixed(self, call: Call) -> Tensor:
        heads, kv_heads = call.heads, call.kv_heads
        long, short = self._tiles(heads, "prefill"), self._tiles(heads, "decode")
        if heads.itemsize == 2:  # room for draft tokens, which float32 has no registers for
            short = short._replace(rows=min(2 * short.rows, max(short.rows, long.rows)))
        window = call.layer.window or NO_WINDOW
        division = Division(heads.share, long.rows, short.rows, window, triton.cdiv(self._programs, kv_heads))
        work = self._work_list(division, call.step)
        call.launch((len(work.long) * kv_heads,), long, "whole", work=work.long)

        split = min(len(work.short), division.most_split)
        parts = call.parts(split, kv_heads, short.rows)
        call.launch((len(work.short) * kv_heads,), short, parts=parts, work=work.short)
        kernels.merge_listed[(split * kv_heads,)](
            *parts,
            call.result,
            work.short,
            call.step.starts,
            KV_HEADS=kv_heads,
            SHARE=heads.share,
            DIM=heads.dim,
            TILE_ROWS=short.rows,
            TILE_PARTS=MOST_PARTS,
            TILE_DIM=heads.tile_dim,
        )
        return call.result

    def _in_fixed_order(self, call: Call) -> Tensor:
        """One compiled kernel serves every row, whatever the batch. It takes no tuned tiles, which differ by host."""
        tiles = self._tiles(call.heads, "prefill", tuned=False)
        if tiles.rows > INVARIANT_ROWS:
            tiles = tiles._replace(rows=INVARIANT_ROWS, warps=4)
        work = self._work_list(Division(call.heads.share, tiles.rows, 0, NO_WINDOW, 1), call.step)
        call.launch((len(work.long) * call.kv_heads,), tiles, "aligned", work=work.long)
        return call.result

    @property
    def _programs(self) -> int:
        return PROGRAMS_PER_MULTIPROCESSOR * self.streams.multiprocessors

    def _tiles(self, heads: Heads, phase: Phase, tuned: bool = True) -> Tiles:
        key, default = _key_and_default(heads, phase, self.streams.capability)
        tiles = self.table.get(key, default) if tuned else default
        return tiles if phase == "prefill" else tiles._replace(rows=default.rows)  # one tile must hold a whole row

    def _work_list(self, division: Division, step: Staged) -> WorkList:
        """A graph's list has room for any step that the graph may run, and gets new contents before each."""
        lists = self._lists.setdefault(step, {})
        if division not in lists:
            room = division.most_items(step.batch.rows, step.sequences) if step.fixed else None
            lists[division] = self._upload(division, step, room)
        return lists[division]

    def _upload(self, division: Division, step: Staged, room: tuple[int, int] | None) -> WorkList:
        long, short = division.items(step.batch.starts, step.host_lengths)
        # Never empty: a kernel is then compiled by the first step of any kind.
        long_room, short_room = (max(1, count) for count in room or (len(long), len(short)))
        first_short = aligned(long_room)
        packed = np.zeros((first_short + short_room, 3), np.int32)
        packed[: len(long)] = long
        packed[first_short : first_short + len(short)] = short
        items = self.streams.upload(torch.from_numpy(packed))
        return WorkList(items, items[:long_room], items[first_short:])


@cache
def _key_and_default(heads: Heads, phase: Phase, capability: tuple[int, int]) -> tuple[str, Tiles]:
    return heads.key(phase), heads.default(phase, capability)
