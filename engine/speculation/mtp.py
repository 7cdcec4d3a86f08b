"""Drafts from the model's own multi-token-prediction layer, which reads a hidden state and the token after it."""

from collections.abc import Callable

from kvferry.engine.lease import Lease
from kvferry.engine.plan import Draft, DraftPass
from kvferry.engine.sequence import Sequence
from kvferry.engine.speculation.passes import Continuation, Feed, ModelProposer
from kvferry.engine.step import Step


class MtpProposer(ModelProposer):
    """Hidden states are gone after the next step, so the layer follows every step, whether it drafts or not."""

    lag = 1

    def __init__(self, run: Callable[[DraftPass], list[Draft]], lease: Lease, group: int, context: int) -> None:
        super().__init__(run, lease, group, context)
        self._unfed: dict[Sequence, tuple[int, Feed]] = {}  # the last step's rows, with each sequence's version

    def observe(self, step: Step, seconds: float) -> None:
        super().observe(step, seconds)
        row = 0
        for sequence, version, start, end, *_, drafts in step.entries:
            following = sequence.tokens[start + 1 : sequence.computed + 1]
            self._unfed[sequence] = version, Feed(sequence, start, following, None, row)
            row += end - start + len(drafts)

    def _can_draft(self, sequence: Sequence) -> bool:
        has_hidden = sequence in self._unfed and self._unfed[sequence][0] == sequence.version
        return has_hidden and super()._can_draft(sequence)

    def _first_feeds(self, chosen: list[Continuation]) -> list[Feed]:
        unfed, self._unfed = self._unfed, {}
        continuations = {each.sequence: each for each in chosen}
        return [
            feed._replace(continuation=continuations.get(sequence))
            for sequence, (version, feed) in unfed.items()
            if version == sequence.version
        ]
