"""A replica's side of recurrent state: which slots each step reads and writes, and which become snapshots.

A step overwrites its sequence's live slot, so the state can't be rewound. To keep the state at a position, a row
writes it to another slot as well. If the step starts there, the live slot is kept and the sequence moves to the other.
Only the live slot is essential. Snapshots, drafts and forks do without when no slot is spare.
"""

from collections.abc import Callable

from kvferry.engine.cache.changes import Change, Snapshotted
from kvferry.engine.cache.keys import KEY_TOKENS, STATE
from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.cache.messages import Admission, Copy
from kvferry.engine.plan import ChunkState
from kvferry.engine.sequence import Sequence, StateSlots

DRAFTING_SEQUENCES = 4  # that have slots leased for all their drafts at once: speculation pays in small batches


class SlotLease:
    def __init__(self, layout: CacheLayout, tell: Callable[[Change], None]) -> None:
        """`tell` passes a change on to the manager."""
        self._layout, self._tell = layout, tell
        self.spare: list[int] = []
        self.drafts = 0  # of a sequence in a step, at most

    def needed(self, sequences: list[Sequence]) -> int:
        """How many spare slots these could use. Half of what they don't need to run is left to published snapshots."""
        forks = sum(len(sequence.followers) + len(sequence.siblings) for sequence in sequences)
        forks = max(0, min(forks, self._layout.most_running - len(sequences)))
        rolling = sum(sequence.state.rolling is not None for sequence in sequences)
        replies = sum(1 + len(each.followers) for each in sequences if each.keys and each.max_tokens > 1)
        drafts = self.drafts * min(len(sequences), DRAFTING_SEQUENCES)
        room = (self._layout.num_slots - len(sequences) - forks) // 2
        return forks + max(0, min(replies + drafts, room) - rolling)

    def settle(self, sequence: Sequence, admission: Admission) -> None:
        sequence.state = StateSlots(admission.slot, dict(admission.snapshots))
        for slot in sequence.state.held():
            self.spare.remove(slot)

    def plan(self, sequence: Sequence, start: int, end: int) -> ChunkState:
        """Where the step that computes the tokens `start` to `end` finds the state, and where it leaves it."""
        state = sequence.state
        source = state.live if start else -1
        if start in state.snapshots:
            state.live, state.snapshots[start] = state.snapshots[start], state.live
        targets = {position: slot for position, slot in state.snapshots.items() if start < position < end}
        boundary = (end - 1) // self._layout.block_size * self._layout.block_size
        if boundary >= start and end >= len(sequence.tokens) and self._rolls_to(sequence, boundary):
            slot = self.spare.pop() if state.rolling is None else state.rolling
            if boundary == start:
                state.live, slot = slot, state.live
            else:
                targets[boundary] = slot
            state.rolling, state.rolling_at = slot, boundary
        return ChunkState(source, targets | {end: state.live})

    def add_draft(self, sequence: Sequence, chunk: ChunkState, end: int) -> None:
        """Give a spare slot to the draft token that ends at `end`."""
        chunk.targets[end] = self.spare.pop()
        sequence.state.drafts.append(chunk.targets[end])

    def accept_drafts(self, sequence: Sequence, count: int) -> None:
        """The state after the last right draft becomes the live one. `computed` counts that draft already."""
        state = sequence.state
        slots = dict(enumerate([state.live, *state.drafts], sequence.computed - count))  # by position
        state.live, state.drafts = slots.pop(sequence.computed), []
        boundary = (sequence.computed - 1) // self._layout.block_size * self._layout.block_size
        if boundary in slots and sequence.keys:
            self.spare += [] if state.rolling is None else [state.rolling]
            state.rolling, state.rolling_at = slots.pop(boundary), boundary
        self.spare += slots.values()

    def advance(self, sequence: Sequence) -> None:
        """Publish the snapshots of its prompt that it has passed."""
        state = sequence.state
        state.committed = sequence.computed
        for position in [position for position in state.snapshots if position < sequence.computed]:
            self._publish(sequence, state.snapshots.pop(position), position)

    def fork(self, parent: Sequence, child: Sequence) -> Copy:
        """It takes a spare slot."""
        child.state = StateSlots(self.spare.pop())
        return Copy("copy", parent.state.live, child.state.live, group=STATE)

    def detach(self, sequence: Sequence) -> int:
        """Publish its rolling snapshot and take its other slots back, but for the live one, which is returned."""
        state, sequence.state = sequence.state, StateSlots()
        if state.rolling is not None and state.rolling_at <= state.committed:
            self._publish(sequence, state.rolling, state.rolling_at)
            state.rolling = None
        live, *others = state.held()
        self.spare += others
        return live

    def release(self, sequence: Sequence) -> None:
        """A reply that ends on a block's boundary leaves its live state as the snapshot."""
        state, end = sequence.state, sequence.computed
        if state.live < 0:
            return
        is_still = 0 < end == state.committed == sequence.planned  # no step in flight has moved it on
        is_wanted = sequence.keys and (sequence.generated or sequence.request.prefetch)
        if is_still and is_wanted and end % self._layout.block_size == 0:
            self.spare += [] if state.rolling is None else [state.rolling]
            state.rolling = None
            self._publish(sequence, self.detach(sequence), end)
        else:
            self.spare.append(self.detach(sequence))

    def _rolls_to(self, sequence: Sequence, position: int) -> bool:
        has_slot = sequence.state.rolling is not None or bool(self.spare)
        return has_slot and sequence.keys is not None and position >= len(sequence.request.prompt)

    def _publish(self, sequence: Sequence, slot: int, position: int) -> None:
        assert sequence.keys
        (key,) = sequence.keys.between(sequence.tokens, position - KEY_TOKENS, position)
        self._tell(Snapshotted(sequence.id, slot, key))
