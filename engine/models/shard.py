"""Which part of a model each tensor-parallel rank holds."""

from dataclasses import dataclass

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.spec import ModelSpec


@dataclass(frozen=True)
class Shard:
    rank: int
    heads: range
    kv_heads: range
    mlp: range
    vocabulary: range
    # Set by `evened`: the part that this rank answers for. The rest is a neighbour's, and must add nothing to a sum.
    core: "Shard | None" = None

    @property
    def own(self) -> "Shard":
        return self.core or self

    @classmethod
    def of(cls, spec: ModelSpec, rank: int = 0, ranks: int = 1) -> "Shard":
        """Ranks take whole groups of heads. With more ranks than groups, several hold a KV head and split its group."""
        if ranks > spec.heads:
            raise ConfigError(f"tensor_parallel_size is {ranks}, but the model has only {spec.heads} heads. Lower it.")
        group = spec.heads // spec.kv_heads
        if ranks <= spec.kv_heads:
            kv_heads = _share(range(spec.kv_heads), rank, ranks)
            heads = range(kv_heads.start * group, kv_heads.stop * group)
        else:
            teams = [_share(range(ranks), kv_head, spec.kv_heads) for kv_head in range(spec.kv_heads)]
            kv_head, team = next((kv_head, team) for kv_head, team in enumerate(teams) if rank in team)
            kv_heads = range(kv_head, kv_head + 1)
            heads = _share(range(kv_head * group, (kv_head + 1) * group), rank - team.start, len(team))
        mlp, vocabulary = (_share(range(n), rank, ranks) for n in (spec.mlp_size, spec.vocab_size))
        return cls(rank, heads, kv_heads, mlp, vocabulary)


def evened(shards: list[Shard], spec: ModelSpec) -> list[Shard]:
    """Each widened to the size of the largest, for a device whose ranks must all run the same graph."""

    def widen(shard: Shard, part: str, limit: int) -> range:
        size = max(len(getattr(each, part)) for each in shards)
        start = min(getattr(shard, part).start, limit - size)
        return range(start, start + size)

    result = []
    for shard in shards:
        kv_heads = widen(shard, "kv_heads", spec.kv_heads)
        heads = widen(shard, "heads", kv_heads.stop * (spec.heads // spec.kv_heads))
        mlp, vocabulary = widen(shard, "mlp", spec.mlp_size), widen(shard, "vocabulary", spec.vocab_size)
        result.append(Shard(shard.rank, heads, kv_heads, mlp, vocabulary, shard))
    return result


def within(whole: range, part: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


def _share(whole: range, index: int, parts: int) -> range:
    return whole[-(-len(whole) * index // parts) : -(-len(whole) * (index + 1) // parts)]
