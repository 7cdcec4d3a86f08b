"""The GPU's KV store and swap space. They are the same whichever attention kernel reads them."""

import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from kvferry.kernels.contract import SwapSpace
from kvferry.kernels.cuda.block_copier import BlockCopier
from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import KVShape
from kvferry.kernels.reference.store import ReferenceStore

SLAB_BYTES = 256 << 20  # a power of two, to which torch rounds pinned memory up

logger = logging.getLogger(__name__)


class CudaStore(ReferenceStore):
    """[layer, k|v, page, token, kv_head, dim], which is the layout that every attention library takes.

    Block n is page n + 1. So a table's -1 leads to page 0, which holds nothing: a graph's padding writes there,
    and a kernel that loads masked keys from behind a window reads there.
    """

    def __init__(self, shape: KVShape, num_blocks: int, streams: Streams) -> None:
        super().__init__(shape, num_blocks, streams.device)
        self._streams, self._copier = streams, BlockCopier(self._memory, shape, streams)
        self._layers = [(layer[0], layer[1]) for layer in self._memory]

    def _allocate(self, device: torch.device) -> Tensor:
        size = (self.shape.layers, 2, self.num_blocks + 1, *self.shape.portable[2:])
        # Zeros: some kernels read a page's unused rows, and 0 * NaN is NaN.
        self._memory = torch.zeros(size, dtype=self.shape.dtype, device=device)
        return self._memory[:, :, 1:].movedim(2, 0)

    def pages(self, layer: int) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, each a contiguous [page, token, kv_head, dim]."""
        return self._layers[layer]

    def write(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        places = slots.to(self._memory.device) + self.shape.block_size
        for pages, rows in zip(self.pages(layer), (keys, values), strict=True):
            pages.flatten(0, 1).index_copy_(0, places, rows.to(pages))

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for part in self._copier.parts(len(sources)):
            self._copier.copy(_pages(sources[part]), _pages(targets[part]))

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        result = torch.empty(len(blocks), *self.shape.portable, dtype=self.shape.dtype)
        for part in self._copier.parts(len(blocks)):
            staged = self._host_buffer[: len(blocks[part])]
            self._copier.to_host(_pages(blocks[part]), [staged])
            self._copier.wait()
            result[part] = staged
        return result

    def import_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        for part in self._copier.parts(len(blocks)):
            self._copier.wait()  # the last part may still be leaving the buffer
            self._copier.to_device([self._host_buffer[: len(blocks[part])].copy_(data[part])], _pages(blocks[part]))

    def new_swap(self, places: int) -> SwapSpace:
        return PinnedSwap(self.shape, places, self._copier, self._streams)

    @cached_property
    def _host_buffer(self) -> Tensor:
        """Exports and imports pass through here, so that no caller holds on to pinned memory."""
        return self._streams.pinned((self._copier.most, *self.shape.portable), self.shape.dtype)


class PinnedSwap(SwapSpace):
    """Pinned a slab at a time, when first used. Only the side stream touches it, so the host never waits."""

    def __init__(self, shape: KVShape, places: int, copier: BlockCopier, streams: Streams) -> None:
        self._shape, self._copier, self._streams = shape, copier, streams
        self._per_slab = max(1, min(places, SLAB_BYTES // shape.block_bytes))
        self._slabs: dict[int, Tensor] = {}
        self._can_pin = True

    def swap_out(self, blocks: Sequence[int], places: Sequence[int]) -> None:
        ordered, pages = zip(*sorted(zip(places, _pages(blocks), strict=True)), strict=True)
        for part in self._copier.parts(len(pages)):
            self._copier.to_host(pages[part], self._runs(ordered[part]))

    def swap_in(self, places: Sequence[int], blocks: Sequence[int]) -> None:
        ordered, pages = zip(*sorted(zip(places, _pages(blocks), strict=True)), strict=True)
        for part in self._copier.parts(len(pages)):
            self._copier.to_device(self._runs(ordered[part]), pages[part])

    def _runs(self, places: Sequence[int]) -> list[Tensor]:
        """Neighbouring places make one transfer."""
        runs = []
        for _, run in groupby(enumerate(places), lambda pair: (pair[1] - pair[0], pair[1] // self._per_slab)):
            (_, first), *rest = run
            slab, offset = divmod(first, self._per_slab)
            runs.append(self._slab(slab)[offset : offset + 1 + len(rest)])
        return runs

    def _slab(self, number: int) -> Tensor:
        size, dtype = (self._per_slab, *self._shape.portable), self._shape.dtype
        if number not in self._slabs and self._can_pin:
            try:
                self._slabs[number] = self._streams.pinned(size, dtype)
            except RuntimeError as error:
                self._can_pin = False
                logger.warning("No more host memory can be pinned (%s). Swapping will be slower.", error)
        if number not in self._slabs:
            self._slabs[number] = torch.empty(size, dtype=dtype)
        return self._slabs[number]


def _pages(blocks: Sequence[int]) -> list[int]:
    return [block + 1 for block in blocks]
