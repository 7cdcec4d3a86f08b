"""Shares a step's attention out among programs. It is planned on the host, once for each kind of layer.

An item is (sequence, piece, pieces). A long chunk's pieces are tiles of its rows. A short one, such as a decode row
or a few draft tokens, fits one small tile, and its pieces are parts of its keys. An item with no pieces is padding.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.kernels.operands import Ints

MOST_PARTS = 32
LEAST_PART = 128  # keys. A shorter part would cost more to merge than it saves.

Numbers = NDArray[np.integer]


class Division(NamedTuple):
    """All that a work list depends on, beside the step."""

    share: int  # query heads to a KV head. A row has this many pairs.
    long_pairs: int  # in a long chunk's tile
    short_pairs: int  # in a short chunk's tile. With 0, every chunk counts as long.
    window: int
    parts: int  # that would keep the GPU busy

    @property
    def most_split(self) -> int:
        """The items of the chunks that have several parts come first, and are no more than this."""
        return 2 * self.parts

    def most_items(self, rows: int, sequences: int) -> tuple[int, int]:
        """Long and short, for any step that is no larger."""
        pairs = rows * self.share
        long_chunks = min(sequences, pairs // (self.short_pairs + 1))
        return pairs // self.long_pairs + long_chunks, sequences + self.parts if self.short_pairs else 0

    def items(self, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """Long and short. The slowest come first, so that no program is left running alone at the end."""
        keys = np.minimum(lengths, self.window)
        order = np.argsort(-keys, kind="stable")
        pairs = np.diff(starts)[order] * self.share
        is_long = pairs > self.short_pairs
        long = _items(order[is_long], -(-pairs[is_long] // self.long_pairs))
        long[:, 1] = long[:, 2] - 1 - long[:, 1]  # later rows see more keys

        short_keys = keys[order[~is_long]]
        part = max(LEAST_PART, -(-int(short_keys.sum()) // self.parts))
        return long, _items(order[~is_long], np.minimum(-(-short_keys // part), MOST_PARTS))


def _items(sequences: Numbers, pieces: Numbers) -> Ints:
    items = np.stack([sequences, pieces.cumsum() - pieces, pieces], 1).astype(np.int32).repeat(pieces, 0)
    items[:, 1] = np.arange(len(items)) - items[:, 1]
    return items
