"""A KV store that keeps its blocks in the portable layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvferry.kernels.contract import KVStore
from kvferry.kernels.operands import KVShape
from kvferry.kernels.pages import zeroed
from kvferry.kernels.portable import recoded


class ReferenceStore(KVStore):
    def __init__(self, shape: KVShape, num_blocks: int, device: torch.device) -> None:
        super().__init__(shape, num_blocks)
        self.data = self._allocate(device)

    def _allocate(self, device: torch.device) -> Tensor:
        """[block, layer, k|v, token, kv_head, dim]"""
        size, dtype = (self.num_blocks, *self.shape.portable), self.shape.dtype
        return zeroed(size, dtype) if device.type == "cpu" else torch.zeros(size, dtype=dtype, device=device)

    def write(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        blocks, offsets = slots // self.shape.block_size, slots % self.shape.block_size
        self.data[blocks, layer, 0, offsets] = self._own(keys)
        self.data[blocks, layer, 1, offsets] = self._own(values)

    def read(self, layer: int, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """These tokens' keys and values, each float32 [token, kv_head, dim]."""
        stored = recoded(self.data[blocks, layer, :, offsets], torch.float32)
        return stored[:, 0], stored[:, 1]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.data[list(targets)] = self.data[list(sources)]

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        return self.data[list(blocks)].cpu()

    def import_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        self.data[list(blocks)] = self._own(data)

    def _own(self, data: Tensor) -> Tensor:
        return recoded(data.to(self.data.device), self.data.dtype)
