"""Between a replica's blocks or slots and portable units, whatever its block size and ranks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvferry.engine.cache.keys import KEY_TOKENS, STATE
from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.cache.messages import ReceivedKV, Wanted
from kvferry.engine.execution.executor import Executor
from kvferry.engine.execution.runner import Runner
from kvferry.kernels.operands import KVShape
from kvferry.kernels.portable import AnyUnit, BadUnit, StateUnit, Unit


class KVCodec:
    def __init__(
        self,
        executor: Executor,
        layout: CacheLayout,
        shapes: Sequence[KVShape],
        state_shape: tuple[int, int, int] | None,
        identity: bytes,
    ) -> None:
        """`shapes` has one for each layer group. They and `state_shape` have all the model's heads."""
        self._executor, self.layout, self.identity = executor, layout, identity
        self.shapes, self._state_shape = shapes, state_shape

    def export(self, wanted: Sequence[Wanted]) -> list[AnyUnit]:
        """Call it between steps."""
        blocks: dict[int, Tensor] = {}
        for shape in dict.fromkeys(self.shapes):
            alike = {each.block: each.group for each in wanted if self._shape_of(each.group) == shape}
            if alike:
                parts = self._executor.call(Runner.export, list(alike), next(iter(alike.values())))
                blocks |= zip(alike, _joined(parts, axis=4).view(shape.dtype), strict=True)
        units: list[AnyUnit] = []
        for group, key, block, offset, tokens in wanted:
            if group == STATE:
                state = _joined(self._executor.call(Runner.export_state, block), axis=1)
                units.append(StateUnit(self.identity, key, group, state))
            else:
                units.append(Unit(self.identity, key, group, blocks[block].narrow(2, offset * KEY_TOKENS, tokens)))
        return units

    def to_blocks(self, units: Sequence[AnyUnit], start: int, end: int) -> ReceivedKV:
        """Arrange the units of tokens `start` to `end` as this replica's blocks. Any thread may call it.

        The last unit may be recurrent state.
        """
        layout, state = self.layout, None
        if units and isinstance(last := units[-1], StateUnit):
            if last.data.shape != self._state_shape:
                raise BadUnit("The recurrent state has another shape than was expected.")
            units, state = units[:-1], last.data.float().numpy()
        numbers = layout.all_units(start, end)
        if len(units) != len(numbers):
            raise BadUnit(f"{len(units)} KV units came where {len(numbers)} were expected.")
        blocks: dict[tuple[int, int], np.ndarray] = {}
        for unit, (group, number) in zip(units, numbers, strict=True):
            shape, tokens = self.shapes[group], min(KEY_TOKENS, end - number * KEY_TOKENS)
            data = unit.converted(shape.dtype).data if isinstance(unit, Unit) else unit.data
            if (unit.group, *data.shape) != (group, shape.layers, 2, tokens, shape.kv_heads, shape.width):
                raise BadUnit("A KV unit has another shape or layer group than was expected.")
            place, offset = divmod(number, layout.units_per_block)
            if (group, place) not in blocks:
                blocks[group, place] = np.zeros((*shape.portable[:-1], shape.head_bytes), np.uint8)
            blocks[group, place][:, :, offset * KEY_TOKENS :][:, :, :tokens] = data.view(torch.uint8).numpy()
        return ReceivedKV(start, end, blocks, state)

    def _shape_of(self, group: int) -> KVShape | None:
        return None if group == STATE else self.shapes[group]


def _joined(parts: list[np.ndarray], axis: int) -> Tensor:
    """The ranks' heads, side by side."""
    return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts, axis))
