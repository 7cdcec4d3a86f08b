"""Drafts from a small model. It computes a sequence's KV only once drafts for it are expected to pay."""

from collections.abc import Callable

from kvferry.engine.lease import Lease
from kvferry.engine.plan import Draft, DraftPass
from kvferry.engine.sequence import Sequence
from kvferry.engine.speculation.passes import Continuation, Feed, ModelProposer

LONGEST_EXPECTED = 256  # tokens that a reply is expected to go on for, however many it may


class DraftModelProposer(ModelProposer):
    """It notes which prefix each full block holds the draft's KV of.

    A block that was cached has the right note. One that was copied, swapped in or fetched doesn't, and is computed.
    """

    def __init__(self, run: Callable[[DraftPass], list[Draft]], lease: Lease, group: int, context: int) -> None:
        super().__init__(run, lease, group, context)
        self._prefix_in: dict[int, int] = {}  # a hash, by block

    def _repays_catching_up(self, continuation: Continuation, sharing: int) -> bool:
        sequence = continuation.sequence
        steps = min(sequence.max_tokens - sequence.generated, LONGEST_EXPECTED) / (1 + continuation.rate)
        gain = self.payoff.gain(continuation.rate, sharing)
        return gain > 0 and self.payoff.repays([steps * gain], continuation.start - self._find_computed(sequence))

    def _first_feeds(self, chosen: list[Continuation]) -> list[Feed]:
        """One step's worth of rows at most, so that a long prompt doesn't stall the streams."""
        layout, rows = self._lease.layout, self._lease.layout.chunk
        feeds: list[Feed] = []
        written: set[int] = set()
        for continuation in sorted(chosen, key=lambda each: each.start - self._find_computed(each.sequence)):
            sequence, start = continuation.sequence, continuation.sequence.draft.computed
            end = min(continuation.start, start + rows)
            table = sequence.tables.groups[self._group]
            blocks = table[start // layout.block_size : layout.blocks_for(end)]
            if start < end and written.isdisjoint(blocks):  # or else it finds a shared prefix computed next time
                is_whole = end == continuation.start
                feeds.append(Feed(sequence, start, sequence.tokens[start:end], continuation if is_whole else None))
                written.update(blocks)
                rows -= end - start
        return feeds

    def _pass(self, feeds: list[Feed], is_first: bool) -> dict[Continuation, int]:
        for feed in feeds:
            table, size = feed.sequence.tables.groups[self._group], self._lease.layout.block_size
            for block in table[feed.start // size : self._lease.layout.blocks_for(feed.start + len(feed.tokens))]:
                self._prefix_in.pop(block, None)
        last_rows = super()._pass(feeds, is_first)
        for feed in feeds if is_first else ():
            self._advance(feed.sequence, feed.start + len(feed.tokens))
        return last_rows

    def _accepted(self, continuation: Continuation, count: int) -> None:
        """Its last draft was never fed back."""
        sequence = continuation.sequence
        if continuation.drafts and sequence.draft.version == sequence.version:
            self._advance(sequence, continuation.start + min(count, len(continuation.drafts) - 1))

    def _find_computed(self, sequence: Sequence) -> int:
        """How many of its tokens have the draft's KV, or need none. The last is always left, for its logits."""
        state, layout, last = sequence.draft, self._lease.layout, len(sequence.tokens) - 1
        table, size = sequence.tables.groups[self._group], layout.block_size
        if state.version != sequence.version:  # it has other blocks now
            state.version, state.computed = sequence.version, 0
        computed = max(min(state.computed, last), layout.first_live(self._group, sequence.computed) * size)
        for place in range(computed // size, last // size):
            if self._prefix_in.get(table[place]) != self._prefix(sequence, place):
                break
            computed = (place + 1) * size
        state.computed = computed
        return computed

    def _advance(self, sequence: Sequence, computed: int) -> None:
        table, size = sequence.tables.groups[self._group], self._lease.layout.block_size
        first = max(sequence.draft.computed // size, self._lease.layout.first_live(self._group, sequence.computed))
        for place in range(first, computed // size):
            self._prefix_in[table[place]] = self._prefix(sequence, place)
        sequence.draft.computed = computed

    def _prefix(self, sequence: Sequence, place: int) -> int:
        """A hash of its tokens to the end of that block. A collision would cost only drafts."""
        hashes, size = sequence.draft.prefixes, self._lease.layout.block_size
        for start in range(len(hashes) * size, (place + 1) * size, size):
            before = hashes[-1] if hashes else sequence.request.cache_salt
            hashes.append(hash((before, *sequence.tokens[start : start + size])))
        return hashes[place]
