"""One step, as the scheduler hands it to the executor, and its result."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvferry.engine.cache.messages import Copy
from kvferry.engine.params import SamplingParams
from kvferry.engine.request import TokenLogprobs


class ChunkState(NamedTuple):
    """The slots of recurrent state that a chunk uses."""

    source: int  # -1 at a sequence's start
    targets: dict[int, int]  # for the state after this many of the sequence's tokens


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. The batch's rows are the decodes', then all chunks' tokens in order."""

    start: int
    token_ids: list[int]  # ~n stands for the token of the last step's nth sampling, which isn't known yet
    tables: list["array[int]"]
    state: ChunkState | None = None
    adapter_slot: int = -1


class SamplingMetadata(NamedTuple):
    """How to sample one token from one row."""

    row: int
    params: SamplingParams
    choice: int
    generated: int
    banned: frozenset[int]
    history: list[int]  # the prompt and the generated tokens, if a penalty needs them
    allowed: bytes | None = None  # a bit for each token, if a grammar limits them


class Joined(NamedTuple):
    """A sequence that is new to the decode batch."""

    number: int
    tables: list["array[int]"]
    params: SamplingParams
    choice: int
    prompt_length: int
    stop_ids: frozenset[int]
    history: list[int]  # its tokens, if a penalty needs them
    carried: int | None  # the sampling of the last step that gives one more
    adapter_slot: int = -1


class TableChange(NamedTuple):
    group: int
    number: int
    place: int
    block: int


class Decodes(NamedTuple):
    """A row and a sampling for each of some sequences in the decode batch, which the ranks know by a number."""

    numbers: list[int]
    positions: list[int]
    token_ids: list[int]  # as a chunk's
    states: list[ChunkState]  # if the model has recurrent state
    joined: list[Joined]  # since the last step that had decodes
    changes: list[TableChange]


class Score(NamedTuple):
    """A prompt token whose logprob is wanted from one row."""

    row: int
    token: int
    top: int


class Sample(NamedTuple):
    token: int
    logprobs: TokenLogprobs | None


@dataclass
class Plan:
    copies: list[Copy]
    chunks: list[Chunk] = field(default_factory=list)
    samplings: list[SamplingMetadata] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    pools: list[slice] = field(default_factory=list)  # rows whose hidden states are to be summed
    decodes: Decodes | None = None  # their rows and samplings come before all others
    holds_sampling: bool = False  # the samplings depend on the last step's tokens, and follow in a call of their own


class Outcome(NamedTuple):
    samples: list[Sample]  # one for each sampling
    scores: list[TokenLogprobs]  # one for each score
    sums: Sequence[NDArray[np.float64]] = ()  # one for each pool


class DraftPass(NamedTuple):
    """One pass of the model that drafts. Its chunks have one table, and each sampling has a row of its own."""

    plan: Plan
    hidden_rows: list[int]  # for a layer that reads hidden states: where each row's is
    is_first: bool  # they are then the target's, of the last step, and otherwise its own, of the last pass


class Draft(NamedTuple):
    token: int
    confidence: float  # its probability by the model that drafted it. 0 if that has overflowed
