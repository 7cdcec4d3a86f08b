"""Between a replica's blocks and portable units, whatever its block size and ranks."""

from collections.abc import Sequence

import numpy as np
import torch

from kvferry.engine.cache.keys import KEY_TOKENS
from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.cache.messages import ReceivedKV, Wanted
from kvferry.engine.execution.executor import Executor
from kvferry.engine.execution.runner import Runner
from kvferry.kernels.operands import KVShape
from kvferry.kernels.portable import BadUnit, Unit


class KVCodec:
    def __init__(
        self, executor: Executor, layout: CacheLayout, shape: KVShape, heads: list[range], identity: bytes
    ) -> None:
        """`shape` has all the model's KV heads, and `heads` are each rank's."""
        self._executor, self.layout, self._shape, self.identity = executor, layout, shape, identity
        # Several ranks may hold the same head.
        self._owners = [rank for rank, own in enumerate(heads) if own not in heads[:rank]]

    def export(self, wanted: Sequence[Wanted]) -> list[Unit]:
        """Call it between steps."""
        place = {block: index for index, block in enumerate(dict.fromkeys(each.block for each in wanted))}
        if not place:
            return []
        parts = self._executor.call(Runner.export, list(place))
        whole = parts[0] if len(parts) == 1 else np.concatenate([parts[rank] for rank in self._owners], axis=4)
        blocks = torch.from_numpy(whole).view(self._shape.dtype)
        return [
            Unit(self.identity, key, group, blocks[place[block]].narrow(2, offset * KEY_TOKENS, tokens))
            for group, key, block, offset, tokens in wanted
        ]

    def to_blocks(self, units: Sequence[Unit], start: int, end: int) -> ReceivedKV:
        """Arrange the units of tokens `start` to `end` as this replica's blocks. Any thread may call it."""
        layout, shape = self.layout, self._shape
        numbers = layout.all_units(start, end)
        if len(units) != len(numbers):
            raise BadUnit(f"{len(units)} KV units came where {len(numbers)} were expected.")
        blocks: dict[tuple[int, int], np.ndarray] = {}
        for unit, (group, number) in zip(units, numbers, strict=True):
            tokens = min(KEY_TOKENS, end - number * KEY_TOKENS)
            data = unit.converted(shape.dtype).data
            if (unit.group, *data.shape) != (group, shape.layers, 2, tokens, shape.kv_heads, shape.width):
                raise BadUnit("A KV unit has another shape or layer group than was expected.")
            place, offset = divmod(number, layout.units_per_block)
            if (group, place) not in blocks:
                blocks[group, place] = np.zeros((*shape.portable[:-1], shape.head_bytes), np.uint8)
            blocks[group, place][:, :, offset * KEY_TOKENS :][:, :, :tokens] = data.view(torch.uint8).numpy()
        return ReceivedKV(start, end, blocks)
