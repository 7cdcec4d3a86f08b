"""top_p without sorting the vocabulary.

A token is first drawn with no regard to top_p. It stands if the likelier tokens make up less than top_p. Otherwise
the draw is repeated among those, with the same noise. They always include the whole nucleus, so the result is the
token that a draw from the nucleus alone gives. That takes about 1 - ln(top_p) rounds.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvferry.kernels.cuda.draw import draw_batch
from kvferry.kernels.cuda.fused import launch
from kvferry.kernels.cuda.fused.kernels import with_noise
from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import Draws

TILE = 8192


@triton.jit
def _share_above(
    row: tl.tensor,
    level: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Of the probability that the floor leaves."""
    total, above = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for start in range(0, VOCABULARY, TILE):
        ids = start + tl.arange(0, TILE)
        scores = tl.load(row + ids, mask=ids < VOCABULARY, other=-float("inf"))
        masses = tl.where(scores < floor, 0.0, tl.exp((scores - peak) / temperature))
        total += masses
        above += tl.where(scores > level, masses, 0.0)
    return tl.sum(above, 0) / tl.sum(total, 0)


@triton.jit
def redraw(
    logits: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    top_ps: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    draw = tl.program_id(0)
    temperature, top_p = tl.load(temperatures + draw), tl.load(top_ps + draw)
    if (temperature > 0) & (top_p < 1):
        row, token = logits + tl.load(rows + draw) * VOCABULARY, tl.load(tokens + draw).to(tl.int32)
        key, peak, floor = tl.load(keys + draw), tl.load(peaks + draw), tl.load(floors + draw)
        level = tl.load(row + token)
        share = _share_above(row, level, floor, peak, temperature, VOCABULARY, TILE)
        # Each round raises the level, and a NaN ends them.
        while (share >= top_p) & (share > 0):
            best, best_ids = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.int32)
            for start in range(0, VOCABULARY, TILE):
                ids = start + tl.arange(0, TILE)
                scores = tl.load(row + ids, mask=ids < VOCABULARY, other=-float("inf"))
                noisy = with_noise(scores, ids, key, peak, temperature)
                better = (scores > level) & (noisy > best)
                best, best_ids = tl.where(better, noisy, best), tl.where(better, ids, best_ids)
            token = tl.min(tl.where(best == tl.max(best, 0), best_ids, VOCABULARY - 1), 0)
            level = tl.load(row + token)
            share = _share_above(row, level, floor, peak, temperature, VOCABULARY, TILE)
        tl.store(tokens + draw, token)


def unsorted_draws(streams: Streams, logits: Tensor, draws: Draws, floors: Tensor | None) -> Tensor:
    (batch, top_ps), width = draw_batch(streams, logits.amax(-1), draws, floors), logits.shape[1]
    tokens, tile = launch.sample(logits, batch).contiguous(), min(TILE, triton.next_power_of_2(width))
    if (draws.top_ps < 1).any():
        given = logits.contiguous(), *batch, top_ps, tokens
        redraw[(len(draws),)](*given, VOCABULARY=width, TILE=tile, num_warps=16, maxnreg=128)
    return tokens
