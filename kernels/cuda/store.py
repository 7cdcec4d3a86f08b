"""The GPU's KV store, state store and swap space. They are the same whichever attention kernel reads them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from kvferry.kernels.contract import StateStore, SwapSpace
from kvferry.kernels.cuda.block_copier import BlockCopier
from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import FP8, FP8_HEADER, KVShape, StateShape
from kvferry.kernels.portable import recoded, to_fp8
from kvferry.kernels.reference.store import ReferenceStore

SLAB_BYTES = 256 << 20  # a power of two, to which torch rounds pinned memory up

Numbering = Callable[[Sequence[int]], list[int]]  # from the engine's numbers to the copier's

logger = logging.getLogger(__name__)


class Pages(NamedTuple):
    """One layer's part of a store."""

    keys: Tensor  # [page, token, kv_head, dim]. Each page is contiguous, and FP8 is held as int8.
    values: Tensor
    key_scales: Tensor | None = None  # with FP8: float32 [page, token, kv_head, 1]
    value_scales: Tensor | None = None

    def read(self, pages: Tensor, offsets: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """These tokens' keys and values, each [token, kv_head, dim]."""

        def gather(data: Tensor, scales: Tensor | None) -> Tensor:
            own = data[pages, offsets]
            return (own if scales is None else own.view(FP8).float() * scales[pages, offsets]).to(dtype)

        return gather(self.keys, self.key_scales), gather(self.values, self.value_scales)


class CudaStore(ReferenceStore):
    """[layer, k|v, page, token, kv_head, dim], which is the layout that every attention library takes.

    Block n is page n + 1. So a table's -1 leads to page 0, which holds nothing: a graph's padding writes there,
    and a kernel that loads masked keys from behind a window reads there.
    """

    def __init__(self, shape: KVShape, num_blocks: int, streams: Streams) -> None:
        super().__init__(shape, num_blocks, streams.device)
        self._streams, self._copier = streams, BlockCopier(self._memory.flatten(0, 1), shape.portable, streams)
        self._layers = [self._pages_in(layer) for layer in self._memory]

    def _allocate(self, device: torch.device) -> Tensor:
        size = (self.shape.layers, 2, self.num_blocks + 1, *self.shape.portable[2:])
        dtype = torch.int8 if self.shape.dtype == FP8 else self.shape.dtype
        # Zeros: some kernels read a page's unused rows, and 0 * NaN is NaN.
        self._memory = torch.zeros(size, dtype=dtype, device=device)
        return self._memory[:, :, 1:].movedim(2, 0)

    def _pages_in(self, layer: Tensor) -> Pages:
        return Pages(*layer)

    def pages(self, layer: int) -> Pages:
        return self._layers[layer]

    def read(self, layer: int, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        return self.pages(layer).read(blocks + 1, offsets, torch.float32)

    def write(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        places = slots.to(self._memory.device) + self.shape.block_size
        for pages, rows in zip(self.pages(layer)[:2], (keys, values), strict=True):
            pages.flatten(0, 1).index_copy_(0, places, rows.to(pages))

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._copier.copy(_pages(sources), _pages(targets))

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        return self._copier.export_blocks(_pages(blocks))

    def import_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        self._copier.import_blocks(_pages(blocks), recoded(data, self.shape.dtype))

    def new_swap(self, places: int) -> SwapSpace:
        return PinnedSwap(places, self._copier, self._streams, own_blocks=_pages, own_places=list)


class Fp8Store(CudaStore):
    """A page holds all its values and then their scales, so that heads stay aligned for the widest loads.

    Copies and swap move pages as they are. Only exports and imports rearrange them.
    """

    def write(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        slots, size = slots.to(self._memory.device), self.shape.block_size
        (codes, scales), (new_codes, new_scales) = self._parts(self._memory[layer]), to_fp8(torch.stack([keys, values]))
        codes[:, slots // size + 1, slots % size] = new_codes.view(torch.int8)
        scales.view(torch.float32)[:, slots // size + 1, slots % size] = new_scales

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        codes, scales = self._parts(super().export_blocks(blocks))
        return torch.cat([scales, codes], -1).view(FP8)

    def import_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        scales, codes = recoded(data, FP8).view(torch.int8).tensor_split([FP8_HEADER], -1)
        pages = torch.cat([codes.flatten(-3), scales.flatten(-3)], -1)
        self._copier.import_blocks(_pages(blocks), pages.view(len(blocks), *self.shape.portable))

    def _pages_in(self, layer: Tensor) -> Pages:
        codes, scales = self._parts(layer)
        return Pages(*codes, *scales.view(torch.float32))

    def _parts(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the values and of the scales' bytes, both [..., token, kv_head, byte]."""
        heads = (self.shape.block_size, self.shape.kv_heads, -1)
        codes, scales = pages.flatten(-3).tensor_split([heads[0] * heads[1] * self.shape.head_dim], -1)
        return codes.unflatten(-1, heads), scales.unflatten(-1, heads)


class CudaStateStore(StateStore):
    """A slot may be larger than a stage or a slab, so each of its layers moves as a block of its own."""

    def __init__(self, shape: StateShape, num_slots: int, streams: Streams) -> None:
        super().__init__(shape, num_slots, streams.device)
        self._streams, self._copier = streams, BlockCopier(self.data.flatten(0, 1)[None], shape.portable[1:], streams)

    def export_slots(self, slots: Sequence[int]) -> Tensor:
        return self._copier.export_blocks(self._layers(slots)).view(len(slots), *self.shape.portable)

    def import_slots(self, slots: Sequence[int], data: Tensor) -> None:
        self._copier.import_blocks(self._layers(slots), data.flatten(0, 1))

    def new_swap(self, places: int) -> SwapSpace:
        layers = self._layers
        return PinnedSwap(places * self.shape.layers, self._copier, self._streams, own_blocks=layers, own_places=layers)

    def _layers(self, slots: Sequence[int]) -> list[int]:
        return [slot * self.shape.layers + layer for slot in slots for layer in range(self.shape.layers)]


class PinnedSwap(SwapSpace):
    """Pinned a slab at a time, when first used. Only the side stream touches it, so the host never waits."""

    def __init__(
        self, places: int, copier: BlockCopier, streams: Streams, own_blocks: Numbering, own_places: Numbering
    ) -> None:
        self._copier, self._streams = copier, streams
        self._own_blocks, self._own_places = own_blocks, own_places
        self._per_slab = max(1, min(places, SLAB_BYTES // copier.block_bytes))
        self._slabs: dict[int, Tensor] = {}
        self._can_pin = True

    def swap_out(self, blocks: Sequence[int], places: Sequence[int]) -> None:
        for pages, runs in self._transfers(blocks, places):
            self._copier.to_host(pages, runs)

    def swap_in(self, places: Sequence[int], blocks: Sequence[int]) -> None:
        for pages, runs in self._transfers(blocks, places):
            self._copier.to_device(runs, pages)

    def _transfers(self, blocks: Sequence[int], places: Sequence[int]) -> Iterator[tuple[Sequence[int], list[Tensor]]]:
        pairs = sorted(zip(self._own_places(places), self._own_blocks(blocks), strict=True))
        for part in self._copier.parts(len(pairs)):
            ordered, pages = zip(*pairs[part], strict=True)
            yield pages, self._runs(ordered)

    def _runs(self, places: Sequence[int]) -> list[Tensor]:
        """Neighbouring places make one transfer."""
        runs = []
        for _, run in groupby(enumerate(places), lambda pair: (pair[1] - pair[0], pair[1] // self._per_slab)):
            (_, first), *rest = run
            slab, offset = divmod(first, self._per_slab)
            runs.append(self._slab(slab)[offset : offset + 1 + len(rest)])
        return runs

    def _slab(self, number: int) -> Tensor:
        size, dtype = (self._per_slab, *self._copier.size), self._copier.dtype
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
