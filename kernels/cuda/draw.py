"""Gumbel-max sampling of many rows at once, with nothing read back from the device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.cuda.staging import aligned
from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import Draws
from kvferry.kernels.reference.draw import gumbel_noise

DRAWS_AT_ONCE = 64  # sorting takes several times the logits' memory


class DrawBatch(NamedTuple):
    """Draws on the device, without their top_p. One entry each."""

    rows: Tensor
    keys: Tensor  # int64
    temperatures: Tensor  # 0 is greedy
    peaks: Tensor  # the row's largest logit
    floors: Tensor


def greedy_draws(streams: Streams, logits: Tensor, draws: Draws) -> Tensor:
    winners = logits.argmax(-1)
    in_order = np.array_equal(draws.rows, np.arange(len(logits)))
    return winners if in_order else winners[streams.upload(torch.from_numpy(draws.rows))]


def sorted_draws(
    streams: Streams,
    sample: Callable[[Tensor, DrawBatch], Tensor],
    logits: Tensor,
    draws: Draws,
    floors: Tensor | None,
) -> Tensor:
    """top_p becomes a floor, which is found by sorting the row."""
    peaks, tokens = logits.amax(-1), []
    for part in (slice(start, start + DRAWS_AT_ONCE) for start in range(0, len(draws), DRAWS_AT_ONCE)):
        own = draws[part]
        batch, top_ps = draw_batch(streams, peaks, own, None if floors is None else floors[part])
        if len(cut := np.flatnonzero((own.temperatures > 0) & (own.top_ps < 1))):
            some = streams.upload(torch.from_numpy(cut))
            settings = batch.temperatures[some], batch.floors[some], top_ps[some]
            batch.floors.index_copy_(0, some, _nucleus_floors(logits[batch.rows[some]], *settings))
        tokens.append(sample(logits, batch))
    return torch.cat(tokens)


def sample_unfused(logits: Tensor, batch: DrawBatch) -> Tensor:
    rows, keys, temperatures, peaks, floors = (column[:, None] for column in batch)
    own = logits[rows[:, 0]]
    noise = gumbel_noise(keys, torch.arange(logits.shape[1], device=logits.device))
    scores = ((own - peaks) / temperatures + noise).masked_fill(own < floors, -torch.inf)
    return torch.where(temperatures > 0, scores, own).argmax(-1)


def draw_batch(streams: Streams, peaks: Tensor, draws: Draws, floors: Tensor | None) -> tuple[DrawBatch, Tensor]:
    """With each draw's top_p. All come to the device in one transfer."""
    count = len(draws)
    packed = np.zeros((5, aligned(count)), np.uint64)
    packed[0, :count], packed[1, :count] = draws.rows, draws.keys
    packed[2:].view(np.float32)[:, :count] = draws.temperatures, draws.floors, draws.top_ps
    numbers = streams.upload(torch.from_numpy(packed.view(np.int64)))
    integers, reals = numbers[:2, :count], numbers[2:].view(torch.float32)[:, :count]
    if floors is not None:
        reals[1].copy_(floors)
    return DrawBatch(integers[0], integers[1], reals[0], peaks[integers[0]], reals[1]), reals[2]


def _nucleus_floors(logits: Tensor, temperatures: Tensor, floors: Tensor, top_p: Tensor) -> Tensor:
    """The least logit among the likeliest tokens that make up `top_p` of what the floor leaves."""
    ordered = logits.sort(descending=True).values
    scaled = (ordered - ordered[:, :1]) / temperatures[:, None]
    mass = scaled.masked_fill(ordered < floors[:, None], -torch.inf).softmax(-1)
    kept = (mass.cumsum(-1) - mass < top_p[:, None]).sum(-1, keepdim=True).clamp(min=1)
    return torch.maximum(ordered.gather(1, kept - 1)[:, 0], floors)
