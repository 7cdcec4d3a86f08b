"""Gumbel-max sampling of many rows at once, with nothing read back from the device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import Draw
from kvferry.kernels.reference.draw import gumbel_noise

DRAWS_AT_ONCE = 64  # sorting takes several times the logits' memory


class DrawBatch(NamedTuple):
    """Draws on the device, with top-p worked into the floors. One entry each."""

    rows: Tensor
    keys: Tensor  # int64
    temperatures: Tensor  # 0 is greedy
    peaks: Tensor  # the row's largest logit
    floors: Tensor


def queue_draws(
    streams: Streams,
    sample: Callable[[Tensor, DrawBatch], Tensor],
    logits: Tensor,
    draws: Sequence[Draw],
    floors: Tensor | None,
) -> Tensor:
    if not any(draw.temperature for draw in draws):
        winners, rows = logits.argmax(-1), [draw.row for draw in draws]
        return winners if rows == list(range(len(logits))) else winners[streams.upload(torch.tensor(rows))]
    peaks = logits.amax(-1)
    parts = [slice(start, start + DRAWS_AT_ONCE) for start in range(0, len(draws), DRAWS_AT_ONCE)]
    batches = (
        _draw_batch(streams, logits, peaks, draws[part], None if floors is None else floors[part]) for part in parts
    )
    return torch.cat([sample(logits, batch) for batch in batches])


def sample_unfused(logits: Tensor, batch: DrawBatch) -> Tensor:
    rows, keys, temperatures, peaks, floors = (column[:, None] for column in batch)
    own = logits[rows[:, 0]]
    noise = gumbel_noise(keys, torch.arange(logits.shape[1], device=logits.device))
    scores = ((own - peaks) / temperatures + noise).masked_fill(own < floors, -torch.inf)
    return torch.where(temperatures > 0, scores, own).argmax(-1)


def _draw_batch(
    streams: Streams, logits: Tensor, peaks: Tensor, draws: Sequence[Draw], floors: Tensor | None
) -> DrawBatch:
    def column(numbers: list[int] | list[float], dtype: type[np.generic]) -> Tensor:
        values = np.array(numbers, dtype)
        return streams.upload(torch.from_numpy(values.view(np.int64) if dtype is np.uint64 else values))

    rows = column([draw.row for draw in draws], np.int64)
    temperatures = column([draw.temperature for draw in draws], np.float32)
    # Given floors are cloned because a slice's address may not be aligned.
    floors = column([draw.floor for draw in draws], np.float32) if floors is None else floors.clone()
    if cut := [number for number, draw in enumerate(draws) if draw.temperature and draw.top_p < 1]:
        some = streams.upload(torch.tensor(cut))
        top_p = column([draw.top_p for draw in draws], np.float32)[some]
        floors.index_copy_(0, some, _nucleus_floors(logits[rows[some]], temperatures[some], floors[some], top_p))
    return DrawBatch(rows, column([draw.key for draw in draws], np.uint64), temperatures, peaks[rows], floors)


def _nucleus_floors(logits: Tensor, temperatures: Tensor, floors: Tensor, top_p: Tensor) -> Tensor:
    """The least logit among the likeliest tokens that make up `top_p` of what the floor leaves."""
    ordered = logits.sort(descending=True).values
    scaled = (ordered - ordered[:, :1]) / temperatures[:, None]
    mass = scaled.masked_fill(ordered < floors[:, None], -torch.inf).softmax(-1)
    kept = (mass.cumsum(-1) - mass < top_p[:, None]).sum(-1, keepdim=True).clamp(min=1)
    return torch.maximum(ordered.gather(1, kept - 1)[:, 0], floors)
