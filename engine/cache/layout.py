"""The shape of a replica's cache, as the bookkeeping sees it."""

from dataclasses import dataclass

from kvferry.engine.cache.keys import KEY_TOKENS

HOLE = -1  # in a block table: the block has left its layers' window


@dataclass(frozen=True)
class CacheLayout:
    """A sequence has one block table for each layer group. Any block can serve any group."""

    block_size: int
    windows: tuple[int | None, ...]  # of each layer group; None is full attention
    num_blocks: int
    num_swap_blocks: int
    chunk: int  # most tokens of one sequence in one step

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def oldest_seen(self, group: int, position: int) -> int:
        window = self.windows[group]
        return max(0, position - window + 1) if window else 0

    def first_live(self, group: int, position: int) -> int:
        """The first block that the token at `position` attends to."""
        return self.oldest_seen(group, position) // self.block_size

    def units(self, group: int, start: int, end: int) -> range:
        """The 16-token units that a sequence with `start` tokens needs, to go on from `end`."""
        first = self.oldest_seen(group, end) if self.windows[group] else start
        return range(first // KEY_TOKENS, -(-end // KEY_TOKENS))

    def all_units(self, start: int, end: int) -> list[tuple[int, int]]:
        """The same for every layer group, as (group, unit), in the order in which they travel."""
        return [(group, unit) for group in range(len(self.windows)) for unit in self.units(group, start, end)]

    @property
    def units_per_block(self) -> int:
        return self.block_size // KEY_TOKENS

    def peak_blocks(self, tokens: int) -> int:
        """The most blocks that a sequence of this length holds at once."""
        whole = self.blocks_for(tokens)
        return sum(min(whole, self.blocks_for(w + self.chunk - 1) + 1) if w else whole for w in self.windows)
