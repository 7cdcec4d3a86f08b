"""How tensor-parallel ranks share out a dimension."""

from dataclasses import dataclass
from typing import NamedTuple


class Span(NamedTuple):
    held: range
    own: range  # what this rank answers for. The rest of `held` is a neighbour's, and must add nothing to a sum

    @property
    def own_part(self) -> slice:
        """Where `own` lies within `held`."""
        return slice(self.own.start - self.held.start, self.own.stop - self.held.start)

    def scaled(self, width: int, before: int = 0) -> "Span":
        """From heads to their channels, after `before` other heads."""
        return Span(*(range((before + each.start) * width, (before + each.stop) * width) for each in self))


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1
    even: bool = False  # all ranks run one graph, so each holds as much as the largest share

    def span(self, total: int) -> Span:
        return self._widened([_share(range(total), rank, self.ranks) for rank in range(self.ranks)], total)

    def kv_heads(self, total: int) -> Span:
        """With more ranks than KV heads, several ranks hold the same one."""
        return self._widened([self._team(rank, total)[0] for rank in range(self.ranks)], total)

    def heads(self, total: int, kv_heads: int) -> Span:
        """The query heads of this rank's KV heads. Ranks that hold the same KV head split its queries."""
        group, shares = total // kv_heads, []
        for rank in range(self.ranks):
            own, team = self._team(rank, kv_heads)
            shares.append(_share(range(own.start * group, own.stop * group), rank - team.start, len(team)))
        return self._widened(shares, self.kv_heads(kv_heads).held.stop * group)

    def _team(self, rank: int, kv_heads: int) -> tuple[range, range]:
        """A rank's KV heads, and the ranks that hold them."""
        if self.ranks <= kv_heads:
            return _share(range(kv_heads), rank, self.ranks), range(rank, rank + 1)
        teams = (_share(range(self.ranks), head, kv_heads) for head in range(kv_heads))
        return next((range(head, head + 1), team) for head, team in enumerate(teams) if rank in team)

    def _widened(self, shares: list[range], limit: int) -> Span:
        own = shares[self.rank]
        size = max(map(len, shares)) if self.even else len(own)
        start = min(own.start, limit - size)
        return Span(range(start, start + size), own)


def _share(whole: range, index: int, parts: int) -> range:
    return whole[-(-len(whole) * index // parts) : -(-len(whole) * (index + 1) // parts)]
