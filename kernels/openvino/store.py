"""A KV store in the layout of OpenVINO's paged attention, which works on its memory in place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvferry.kernels.contract import KVStore
from kvferry.kernels.operands import KVShape
from kvferry.kernels.pages import zeroed
from kvferry.kernels.portable import recoded
from kvferry.kernels.registry import OPENVINO_BLOCK


class OpenVinoStore(KVStore):
    """A block is one or more of OpenVINO's pages of 32 tokens. One more block, of zeros, stands in for holes."""

    def __init__(self, shape: KVShape, num_blocks: int) -> None:
        super().__init__(shape, num_blocks)
        self.pages_per_block = shape.block_size // OPENVINO_BLOCK
        size = (shape.layers, 2, num_blocks + 1, self.pages_per_block, shape.kv_heads, OPENVINO_BLOCK, shape.width)
        self.data = zeroed(size, shape.dtype, huge_pages=True)
        # OpenVINO reads a bfloat16 cache only in a graph that computes in bfloat16, and no other float cache there.
        self.arithmetic: torch.dtype = torch.bfloat16 if shape.dtype == torch.bfloat16 else torch.float32

    def pages(self, layer: int, kind: int) -> Tensor:
        """Keys (0) or values (1): [page, kv_head, token, dim]"""
        return self.data[layer, kind].flatten(0, 1)

    def write(self, layer: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        for kind, rows in enumerate((keys, values)):
            stored = recoded(rows, self.shape.dtype)
            self.pages(layer, kind)[slots // OPENVINO_BLOCK, :, slots % OPENVINO_BLOCK] = stored

    def read(self, layer: int, slots: Tensor) -> list[Tensor]:
        """What `write` was given, in float32."""
        rows = (self.pages(layer, kind)[slots // OPENVINO_BLOCK, :, slots % OPENVINO_BLOCK] for kind in range(2))
        return [recoded(each, torch.float32) for each in rows]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.data[:, :, list(targets)] = self.data[:, :, list(sources)]

    def export_blocks(self, blocks: Sequence[int]) -> Tensor:
        return self._by_token()[list(blocks)].reshape(len(blocks), *self.shape.portable).contiguous()

    def import_blocks(self, blocks: Sequence[int], data: Tensor) -> None:
        self._by_token()[list(blocks)] = recoded(data, self.shape.dtype).unflatten(3, (-1, OPENVINO_BLOCK))

    def _by_token(self) -> Tensor:
        """[block, layer, k|v, page, token, kv_head, dim]"""
        return self.data.permute(2, 0, 1, 3, 5, 4, 6)
