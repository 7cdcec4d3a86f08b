"""What the scheduler asks of a source of draft tokens, and the source that needs no model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from kvferry.engine.sequence import Sequence
from kvferry.engine.step import Step


class Proposer(ABC):
    @abstractmethod
    def propose(self, wanted: Mapping[Sequence, int], sharing: int, rows: int) -> Mapping[Sequence, list[int]]:
        """Up to that many drafts for each sequence, in a step of `sharing` sequences that has `rows` to spare."""

    def observe(self, step: Step, seconds: float) -> None:  # noqa: B027
        """A step has taken this long, and has been committed."""


class PromptLookup(Proposer):
    """Each sequence's n-gram proposer."""

    def propose(self, wanted: Mapping[Sequence, int], sharing: int, rows: int) -> Mapping[Sequence, list[int]]:
        return {each: each.proposer.propose(each.tokens, min(most, rows), sharing) for each, most in wanted.items()}
