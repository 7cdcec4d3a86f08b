"""Moves blocks between a store and pinned host memory, beside the steps and without the host waiting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import KVShape

STAGE_BYTES = 32 << 20


@dataclass
class Stage:
    blocks: Tensor  # [block, layer, k|v, token, kv_head, dim] on the device
    free: Any  # an event


class BlockCopier:
    """A block lies in two pieces for each layer, which would cross the bus as that many small transfers.

    So the main stream gathers blocks into a stage, and the side stream moves the stage. With two stages, one is
    gathered while the other moves. The store is touched by the main stream alone, so a block may be reused at once.
    """

    def __init__(self, memory: Tensor, shape: KVShape, streams: Streams) -> None:
        """`memory` is [layer, k|v, block, token, kv_head, dim]."""
        blocks = memory.shape[2]
        self.most = max(1, min(blocks, STAGE_BYTES // shape.block_bytes))  # blocks in one call
        self._streams, self._pieces = streams, memory.view(2 * shape.layers * blocks, -1)
        self._first_pieces = torch.arange(2 * shape.layers) * blocks
        stages = [streams.for_both((self.most, *shape.portable), shape.dtype) for _ in range(2)]
        self._stages = cycle([Stage(stage, streams.mark(streams.main)) for stage in stages])

    def parts(self, count: int) -> Iterator[slice]:
        return (slice(start, start + self.most) for start in range(0, count, self.most))

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        stage = self._gather(sources)
        self._scatter(stage, targets)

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
