"""The cache manager's authority over one replica's slots of recurrent state: snapshots, eviction and swap.

A running sequence's slots count as leased. The manager takes one over when it becomes a snapshot, or when its
sequence is preempted or handed off.
"""

from collections.abc import Iterable

from kvferry.engine.cache.keys import KEY_TOKENS, STATE
from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.cache.messages import Ask, Grant
from kvferry.engine.cache.pool import BlockPool

PROMPT_MARGIN = 16  # tokens at a prompt's end that a chat template may write differently in the next turn
WORTH_A_SNAPSHOT = 32  # tokens that prompts must share, beyond the last snapshot


class ReplicaSlots:
    def __init__(self, layout: CacheLayout, leased: Iterable[int]) -> None:
        self.block_size = layout.block_size
        self.device, self.swap = BlockPool(layout.num_slots), BlockPool(layout.num_swap_slots)
        self.leased = set(leased)
        self.kept: dict[int, int] = {}  # the slot of each sequence that was preempted or handed off
        self.coming: dict[int, set[bytes]] = {}  # snapshots that each sequence is about to take or fetch
        self.device.restore(dict.fromkeys(self.leased, 1))

    def lease(self, count: int, grant: Grant) -> list[int]:
        slots = [self.device.allocate() for _ in range(min(count, self.device.available))]
        self.leased.update(slots)
        grant.leased_slots += slots
        return slots

    def take_back(self, slot: int) -> None:
        self.leased.remove(slot)
        self.device.release(slot)

    def publish(self, sequence: int, slot: int, key: bytes) -> None:
        self.coming.get(sequence, set()).discard(key)
        self.device.publish(slot, STATE, [key])
        self.take_back(slot)

    def keep(self, sequence: int, slot: int) -> None:
        """Take over the slot of a sequence that has stopped, if it has one."""
        self.coming.pop(sequence, None)
        if slot >= 0:
            self.leased.remove(slot)
            self.kept[sequence] = slot

    def release(self, sequence: int) -> None:
        self.coming.pop(sequence, None)
        if sequence in self.kept:
            self.device.release(self.kept.pop(sequence))

    def find(self, keys: list[bytes], tokens: int) -> int | None:
        """The slot with a snapshot of exactly the first `tokens` tokens."""
        if tokens % KEY_TOKENS or not 0 < tokens <= len(keys) * KEY_TOKENS:
            return None
        return self.device.index.get((STATE, key_at(keys, tokens)))

    def is_coming(self, keys: list[bytes]) -> bool:
        coming = set().union(*self.coming.values())
        return bool(coming) and not coming.isdisjoint(keys)

    def lease_beside(self, snapshot: int, grant: Grant) -> int:
        """A slot for a copy of the snapshot. If no other is available, the snapshot is evicted and that is its own."""
        self.device.retain(snapshot)
        other = self.lease(1, grant)
        self.device.release(snapshot)
        return (other or self.lease(1, grant))[0]

    def plan_snapshots(self, ask: Ask, computed: int, shared: int, grant: Grant) -> dict[int, int]:
        """Slots for a new sequence's snapshots, by position. It has its first `shared` tokens in common with another.

        They lie where its prompt may be continued, where the prompts diverge, and where what it has fetched ends.
        """
        size, known = self.block_size, len(ask.keys) * KEY_TOKENS
        near_end = min(ask.prompt - PROMPT_MARGIN, known) // size * size
        fork = shared // size * size
        positions = [near_end] if near_end > computed else []
        if computed + WORTH_A_SNAPSHOT <= fork < near_end:
            positions.append(fork)
        if 0 < computed < ask.prompt and computed <= known and computed % size == 0:
            positions.append(computed)
        keys = {position: key_at(ask.keys, position) for position in positions}
        missing = [at for at, key in keys.items() if not ((STATE, key) in self.device.index or self.is_coming([key]))]
        slots = dict(zip(missing, self.lease(len(missing), grant), strict=False))
        self.coming[ask.sequence] = {keys[position] for position in slots}
        return slots


def key_at(keys: list[bytes], tokens: int) -> bytes:
    return keys[tokens // KEY_TOKENS - 1]
