"""The steps that need the most memory. A GPU runs them before its cache is sized, which also compiles its kernels."""

from array import array

from kvferry.engine.cache.layout import CacheLayout
from kvferry.engine.params import SamplingParams
from kvferry.engine.plan import Chunk, ChunkState, DraftPass, Plan, SamplingMetadata, Score

SHORT = 64  # tokens of the sequences beside the longest
LOGPROBS = 20


def profile_plans(layout: CacheLayout, context: int, max_num_seqs: int, head_rows: int) -> list[Plan]:
    """Prefill at the end of the context, decode of a full batch, and both at once. They use only block 0."""
    params = SamplingParams(top_k=50, top_p=0.9, logprobs=LOGPROBS, seed=0)

    def chunk(end: int, rows: int) -> Chunk:
        tables = [array("i", [0] * layout.blocks_for(end)) for _ in layout.groups]
        return Chunk(end - rows, [0] * rows, tables, ChunkState(-1, {}) if layout.num_slots else None)

    def samplings(rows: range) -> list[SamplingMetadata]:
        return [SamplingMetadata(row, params, 0, 0, frozenset(), []) for row in rows]

    rows, sequences = min(layout.chunk, context), min(layout.chunk, max_num_seqs)
    wholes = [chunk(context, min(rows, layout.chunk - start)) for start in range(0, layout.chunk, rows)][:sequences]
    scores = [Score(row, 0, LOGPROBS) for row in range(rows - 1)]
    shorts = [chunk(min(context, SHORT), 1)] * (sequences - 1)
    return [
        Plan([], wholes, samplings(range(max(0, rows - head_rows), rows)), scores),
        Plan([], [*shorts, chunk(context, min(rows, layout.chunk - len(shorts)))], samplings(range(sequences))),
        Plan([], [*shorts, chunk(context, 1)], samplings(range(sequences))),
    ]


def profile_pass(plan: Plan, sequences: int, context: int) -> DraftPass:
    """The same rows for the model that drafts, as far as its own context goes."""
    chunks = [
        Chunk(max(0, min(each.start, context - len(each.token_ids))), each.token_ids[:context], each.tables[:1])
        for each in plan.chunks
    ]
    rows = list(range(sum(len(each.token_ids) for each in chunks)))
    samplings = [plan.samplings[0]._replace(row=row) for row in rows[:sequences]]
    return DraftPass(Plan([], chunks, samplings), rows, is_first=True)
