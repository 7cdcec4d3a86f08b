"""The shape of a replica's cache, as the bookkeeping sees it."""

from dataclasses import dataclass

from kvferry.engine.cache.keys import KEY_TOKENS
from kvferry.engine.cache.spec import CacheSpec

HOLE = -1  # in a block table: the block has left its layers' window


@dataclass(frozen=True)
class CacheLayout:
    """A sequence has one block table for each layer group. Any block can serve any group."""

    block_size: int
    groups: tuple[CacheSpec, ...]
    num_blocks: int
    num_swap_blocks: int
    chunk: int  # most tokens of one sequence in one step
    num_slots: int = 0  # of recurrent state, if the model has any
    num_swap_slots: int = 0

    @property
    def most_running(self) -> int:
        """How many sequences are given recurrent state at once. A quarter of the slots is left for snapshots."""
        return self.num_slots - self.num_slots // 4

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def first_live(self, group: int, position: int) -> int:
        """The first block that the token at `position` needs."""
        return self.groups[group].oldest_seen(position) // self.block_size

    def units(self, group: int, start: int, end: int) -> range:
        """The 16-token units that a sequence with `start` tokens needs, to go on from `end`."""
        spec = self.groups[group]
        first = start if spec.keeps_all else spec.oldest_seen(end)
        return range(first // KEY_TOKENS, -(-end // KEY_TOKENS))

    def all_units(self, start: int, end: int) -> list[tuple[int, int]]:
        """The same for every layer group, as (group, unit), in the order in which they travel."""
        return [(group, unit) for group in range(len(self.groups)) for unit in self.units(group, start, end)]

    @property
    def units_per_block(self) -> int:
        return self.block_size // KEY_TOKENS

    def peak_blocks(self, tokens: int) -> int:
        """The most blocks that a sequence of this length holds at once."""
        whole = self.blocks_for(tokens)
        # A window may start in the middle of a block.
        return sum(min(whole, self.blocks_for(spec.most_held(tokens, self.chunk)) + 1) for spec in self.groups)
