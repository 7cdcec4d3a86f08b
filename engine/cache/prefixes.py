"""Which prefixes a cache can serve, and which are asked for most."""

import bisect
from collections.abc import Container

from kvferry.engine.cache.keys import KEY_TOKENS, STATE
from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.cache.pool import Name

REMEMBERED = 256


def longest_prefix(layout: CacheLayout, keys: list[bytes], index: Container[Name], piece: int, known: int = 0) -> int:
    """The most tokens for which `index` has every piece of the full groups, and the last window of the others.

    A piece is `piece` tokens, named by its last key. The full groups' first `known` tokens need not be there.
    """
    per_piece, groups = piece // KEY_TOKENS, range(len(layout.groups))
    full = [group for group in groups if layout.groups[group].keeps_all]
    windowed = [group for group in groups if group not in full]
    names = keys[per_piece - 1 :: per_piece]
    length = min(known // piece, len(names))
    while length < len(names) and all((group, names[length]) in index for group in full):
        length += 1
    while length > known // piece:
        window = (
            (group, place)
            for group in windowed
            for place in range(layout.groups[group].oldest_seen(length * piece) // piece, length)
        )
        gap = next((place for group, place in window if (group, names[place]) not in index), None)
        if gap is None:
            return length * piece
        length = gap  # every longer prefix has it in its window too
    return 0


def last_snapshot(keys: list[bytes], indexes: list[Container[Name]], tokens: int, beyond: int = 0) -> int:
    """The most of the first `tokens` tokens whose recurrent state is in one of the indexes, if over `beyond`."""
    for count in range(tokens // KEY_TOKENS, beyond // KEY_TOKENS, -1):
        name = STATE, keys[count - 1]
        if any(name in index for index in indexes):
            return count * KEY_TOKENS
    return 0


def common_tokens(keys: list[bytes], others: list[bytes]) -> int:
    """How many leading tokens two chains of keys share."""
    places = range(min(len(keys), len(others)))
    return KEY_TOKENS * bisect.bisect_left(places, True, key=lambda place: keys[place] != others[place])


class HotPrefixes:
    """Counts cache hits by prefix. Counts are halved when it fills, so old favourites fade."""

    def __init__(self) -> None:
        self._hits: dict[bytes, tuple[float, list[bytes]]] = {}

    def record(self, keys: list[bytes]) -> None:
        self._hits[keys[-1]] = self._hits.get(keys[-1], (0,))[0] + 1, keys
        if len(self._hits) > REMEMBERED:
            self._hits = {keys[-1]: (hits / 2, keys) for hits, keys in self._ranked()[: REMEMBERED // 2]}

    def hottest(self, tokens: int) -> list[list[bytes]]:
        """As many as fit in `tokens`, by the work that they saved."""
        chosen = []
        for _, keys in self._ranked():
            if len(keys) * KEY_TOKENS <= tokens:
                chosen.append(keys)
                tokens -= len(keys) * KEY_TOKENS
        return chosen

    def _ranked(self) -> list[tuple[float, list[bytes]]]:
        return sorted(self._hits.values(), key=lambda entry: -entry[0] * len(entry[1]))
