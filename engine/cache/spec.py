"""What a layer keeps in the cache. Layers with equal specs are grouped, and a group shares one block table."""

from collections.abc import Sequence
from dataclasses import dataclass

MOST_PADDING = 1 / 8  # of the layers, that may be added to make the groups one size


@dataclass(frozen=True)
class CacheSpec:
    """Keys and values: of every token, or of a sliding window."""

    kv_heads: int
    head_dim: int
    window: int | None = None

    @property
    def keeps_all(self) -> bool:
        return not self.window

    def oldest_seen(self, position: int) -> int:
        """The first token that the one at `position` needs."""
        return max(0, position - self.window + 1) if self.window else 0

    def most_held(self, tokens: int, chunk: int) -> int:
        """How many of a sequence's tokens are needed at once, when it is computed `chunk` at a time."""
        return min(tokens, self.window + chunk - 1) if self.window else tokens


@dataclass(frozen=True)
class LayerGroups:
    """Groups have the same number of layers, so that one pool of blocks serves them all."""

    size: int
    specs: tuple[CacheSpec, ...]  # of each group
    places: tuple[tuple[int, int], ...]  # each layer's group, and its index there

    @classmethod
    def of(cls, layers: Sequence[CacheSpec]) -> "LayerGroups":
        assert len({(spec.kv_heads, spec.head_dim) for spec in layers}) == 1, "a store has one shape of block"
        kinds = {spec: [n for n, each in enumerate(layers) if each == spec] for spec in dict.fromkeys(layers)}

        def padding(size: int) -> int:
            return sum(-len(alike) % size for alike in kinds.values())

        sizes = range(1, max(map(len, kinds.values())) + 1)
        size = max(size for size in sizes if padding(size) <= MOST_PADDING * len(layers))
        groups = [alike[start : start + size] for alike in kinds.values() for start in range(0, len(alike), size)]
        places = {layer: (group, index) for group, each in enumerate(groups) for index, layer in enumerate(each)}
        return cls(size, tuple(layers[each[0]] for each in groups), tuple(places[n] for n in range(len(layers))))
