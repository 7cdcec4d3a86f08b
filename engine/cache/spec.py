"""What a layer keeps in the cache. Layers with equal specs are grouped, and a group shares one block table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MOST_PADDING = 1 / 8  # of the layers, that may be added to make the groups one size
NO_GROUP = -1  # in the place of a layer that has no block table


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
class StateSpec:
    """Recurrent state, whose size doesn't depend on the sequence's length. Ranks share it out by heads."""

    heads: int
    width: int  # float32 numbers of one head


@dataclass(frozen=True)
class SharedKV:
    """Nothing: the layer reads the keys and values of an earlier one."""

    layer: int


LayerCache = CacheSpec | StateSpec | SharedKV


class BlockShape(NamedTuple):
    """What a block of one KV store holds for each token."""

    layers: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class LayerGroups:
    """Any block number can serve any group, so groups with the same heads have the same number of layers.

    Each shape of heads has a KV store of its own, and a block number has memory in all of them.
    """

    specs: tuple[CacheSpec, ...]  # of each group
    places: tuple[tuple[int, int], ...]  # each layer's group and its index there, or its index among recurrent layers
    shapes: tuple[BlockShape, ...]  # of each KV store
    state: StateSpec | None  # of each recurrent layer
    state_layers: int

    @property
    def size(self) -> int:
        """The layers of a group in the first store."""
        return self.shapes[0].layers

    def store_of(self, group: int) -> int:
        return [shape[1:] for shape in self.shapes].index(_heads(self.specs[group]))

    @classmethod
    def of(cls, layers: Sequence[LayerCache]) -> "LayerGroups":
        kinds: dict[CacheSpec, list[int]] = {}
        for number, spec in enumerate(layers):
            if isinstance(spec, CacheSpec):
                kinds.setdefault(spec, []).append(number)
        states = {number: spec for number, spec in enumerate(layers) if isinstance(spec, StateSpec)}
        assert kinds, "some layer keeps keys and values"
        assert len(set(states.values())) <= 1, "a slot has one shape of state"
        assert not states or all(spec.keeps_all for spec in kinds), "a snapshot is of use with all the blocks before it"

        sizes = _group_sizes({spec: len(alike) for spec, alike in kinds.items()})
        specs: list[CacheSpec] = []
        places = {layer: (NO_GROUP, index) for index, layer in enumerate(states)}
        for spec, alike in kinds.items():
            size = sizes[_heads(spec)]
            for start in range(0, len(alike), size):
                places |= {layer: (len(specs), index) for index, layer in enumerate(alike[start : start + size])}
                specs.append(spec)
        return cls(
            specs=tuple(specs),
            places=tuple(places[spec.layer if isinstance(spec, SharedKV) else n] for n, spec in enumerate(layers)),
            shapes=tuple(BlockShape(size, *heads) for heads, size in sizes.items()),
            state=next(iter(states.values()), None),
            state_layers=len(states),
        )


def _heads(spec: CacheSpec) -> tuple[int, int]:
    return spec.kv_heads, spec.head_dim


def _group_sizes(counts: dict[CacheSpec, int]) -> dict[tuple[int, int], int]:
    """For each shape of heads: groups as large as padding allows, with blocks of about one size in all stores."""
    allowed = {}
    for heads in dict.fromkeys(map(_heads, counts)):
        alike = [count for spec, count in counts.items() if _heads(spec) == heads]
        sizes = range(1, max(alike) + 1)
        allowed[heads] = [size for size in sizes if sum(-count % size for count in alike) <= MOST_PADDING * sum(alike)]
    target = min(max(sizes) * math.prod(heads) for heads, sizes in allowed.items())
    return {
        heads: min(sizes, key=lambda size: abs(size * math.prod(heads) - target)) for heads, sizes in allowed.items()
    }
