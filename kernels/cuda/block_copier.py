"""Moves blocks between a store and pinned host memory, beside the steps and without the host waiting."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from kvferry.kernels.cuda.streams import Streams

STAGE_BYTES = 32 << 20


@dataclass
class Stage:
    blocks: Tensor  # in the portable layout, on the device
    free: Any  # an event


class BlockCopier:
    """A block lies in two pieces for each layer, which would cross the bus as that many small transfers.

    So the main stream gathers blocks into a stage, and the side stream moves the stage. With two stages, one is
    gathered while the other moves. The store is touched by the main stream alone, so a block may be reused at once.
    """

    def __init__(self, memory: Tensor, size: Sequence[int], streams: Streams) -> None:
        """`memory` is [piece, block, ...], and a block whose pieces are joined has this size."""
        pieces, blocks = memory.shape[:2]
        self.size, self.dtype = tuple(size), memory.dtype
        self.block_bytes = math.prod(size) * memory.itemsize
        self.most = max(1, min(blocks, STAGE_BYTES // self.block_bytes))  # blocks in one call
        self._streams, self._pieces = streams, memory.view(pieces * blocks, -1)
        self._first_pieces = torch.arange(pieces) * blocks
        stages = [streams.for_both((self.most, *size), self.dtype) for _ in range(2)]
        self._stages = cycle([Stage(stage, streams.mark(streams.main)) for stage in stages])

    def parts(self, count: int) -> Iterator[slice]:
        return (slice(start, start + self.most) for start in range(0, count, self.most))

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for part in self.parts(len(sources)):
            self._scatter(self._gather(sources[part]), targets[part])

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        result = torch.empty(len(blocks), *self.size, dtype=self.dtype)
        for part in self.parts(len(blocks)):
            staged = self._host_buffer[: len(blocks[part])]
            self.to_host(blocks[part], [staged])
            self.wait()
            result[part] = staged
        return result

    def import_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        for part in self.parts(len(blocks)):
            self.wait()  # the last part may still be leaving the buffer
            self.to_device([self._host_buffer[: len(blocks[part])].copy_(data[part])], blocks[part])

    def to_host(self, blocks: Sequence[int], runs: list[Tensor]) -> None:
        """`runs` are pinned, and have room for the blocks between them."""
        streams, stage = self._streams, self._gather(blocks)
        streams.side.wait_stream(streams.main)
        with streams.on_side():
            for run, staged in zip(runs, _like(stage, runs), strict=True):
                run.copy_(staged, non_blocking=True)
        stage.free = streams.mark(streams.side)

    def to_device(self, runs: list[Tensor], blocks: Sequence[int]) -> None:
        streams, stage = self._streams, next(self._stages)
        streams.side.wait_event(stage.free)
        with streams.on_side():
            for run, staged in zip(runs, _like(stage, runs), strict=True):
                staged.copy_(run, non_blocking=True)
        streams.main.wait_stream(streams.side)
        self._scatter(stage, blocks)

    def wait(self) -> None:
        """Until the host's side of every transfer so far is done."""
        self._streams.mark(self._streams.side).synchronize()

    @cached_property
    def _host_buffer(self) -> Tensor:
        """Exports and imports pass through here, so that no caller holds on to pinned memory."""
        return self._streams.pinned((self.most, *self.size), self.dtype)

    def _gather(self, blocks: Sequence[int]) -> Stage:
        stage, pieces = next(self._stages), self._pieces_of(blocks)
        self._streams.main.wait_event(stage.free)
        torch.index_select(self._pieces, 0, pieces, out=stage.blocks[: len(blocks)].view(len(pieces), -1))
        return stage

    def _scatter(self, stage: Stage, blocks: Sequence[int]) -> None:
        pieces = self._pieces_of(blocks)
        self._pieces.index_copy_(0, pieces, stage.blocks[: len(blocks)].view(len(pieces), -1))
        stage.free = self._streams.mark(self._streams.main)

    def _pieces_of(self, blocks: Sequence[int]) -> Tensor:
        return self._streams.upload((torch.tensor(blocks)[:, None] + self._first_pieces).flatten())


def _like(stage: Stage, runs: list[Tensor]) -> Sequence[Tensor]:
    lengths = [len(run) for run in runs]
    return list(stage.blocks[: sum(lengths)].split(lengths))
