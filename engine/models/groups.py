"""Sorts layers into groups that share a block table."""

from collections.abc import Sequence
from dataclasses import dataclass

MOST_PADDING = 1 / 8


@dataclass(frozen=True)
class LayerGroups:
    """Groups are the same size, so that one pool of blocks serves them all. Each has one kind of attention."""

    size: int
    windows: tuple[int | None, ...]  # of each group
    places: tuple[tuple[int, int], ...]  # each layer's group, and its index there

    @classmethod
    def of(cls, windows: Sequence[int | None]) -> "LayerGroups":
        kinds = {window: [n for n, each in enumerate(windows) if each == window] for window in dict.fromkeys(windows)}

        def padding(size: int) -> int:
            return sum(-len(layers) % size for layers in kinds.values())

        allowed = (
            size for size in range(1, max(map(len, kinds.values())) + 1) if padding(size) <= MOST_PADDING * len(windows)
        )
        size = max(allowed)
        groups = [
            (window, layers[start : start + size])
            for window, layers in kinds.items()
            for start in range(0, len(layers), size)
        ]
        places = {
            layer: (group, index) for group, (_, layers) in enumerate(groups) for index, layer in enumerate(layers)
        }
        return cls(size, tuple(window for window, _ in groups), tuple(places[layer] for layer in range(len(windows))))
