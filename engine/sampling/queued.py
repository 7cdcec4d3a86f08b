"""The sampler for a `QueuedBackend`: the same tokens, from whole batches, and nothing read until it is asked for."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvferry.engine.plan import Pick, Sample
from kvferry.engine.request import TokenLogprobs
from kvferry.engine.sampling.sampler import adjust, noise_key, temperature_of
from kvferry.kernels.contract import QueuedBackend
from kvferry.kernels.operands import Draw


def queue_samples(
    backend: QueuedBackend, logits: Tensor, picks: Sequence[tuple[int, Pick]]
) -> tuple[Tensor, Callable[[], list[Sample]]]:
    """As `sample`. Returns the tokens on the device, and a function that waits for the samples."""
    scored = {
        number: pick.params.logprobs for number, (_, pick) in enumerate(picks) if pick.params.logprobs is not None
    }
    raw = logits.log_softmax(-1) if scored else None
    for row, pick in dict(picks).items():
        adjust(logits[row], pick)
    draws = []
    for row, pick in picks:
        temperature = temperature_of(pick.params)
        draws.append(Draw(row, temperature, noise_key(pick) if temperature else 0, top_p=pick.params.top_p))
    tokens = backend.queue_draws(logits, draws, _floors(backend, logits, picks))
    on_host = backend.download(tokens)
    descriptions: Callable[[], list[TokenLogprobs]] = list
    if raw is not None:
        chosen, rows = tokens[backend.upload(torch.tensor(list(scored)))], [picks[number][0] for number in scored]
        descriptions = queue_descriptions(backend, raw, rows, chosen, list(scored.values()))

    def wait() -> list[Sample]:
        described = dict(zip(scored, descriptions(), strict=True))
        return [Sample(token, described.get(number)) for number, token in enumerate(on_host().tolist())]

    return tokens, wait


def queue_descriptions(
    backend: QueuedBackend, logprobs: Tensor, rows: list[int], tokens: Tensor, tops: list[int]
) -> Callable[[], list[TokenLogprobs]]:
    """As `describe`, for each of these rows with its token and its number of alternatives."""
    places = backend.upload(torch.tensor(rows))
    own = logprobs[places, tokens]
    # In parts: many choices may share a row.
    parts = zip(places.split(len(logprobs)), own.split(len(logprobs)), strict=True)
    ranks = torch.cat([(logprobs[some] > values[:, None]).sum(-1) + 1 for some, values in parts])
    best_values, best_ids = logprobs.topk(min(max(tops), logprobs.shape[1]))
    columns = [backend.download(each) for each in (tokens, own, ranks, best_ids[places], best_values[places])]

    def wait() -> list[TokenLogprobs]:
        return [
            TokenLogprobs(token, value, rank, list(zip(ids[:top], values[:top], strict=True)))
            for top, token, value, rank, ids, values in zip(tops, *(each().tolist() for each in columns), strict=True)
        ]

    return wait


def _floors(backend: QueuedBackend, logits: Tensor, picks: Sequence[tuple[int, Pick]]) -> Tensor | None:
    """For each pick, the lowest logit that `top_k` and `min_p` let through."""
    counts, margins = [], []
    for _, pick in picks:
        params, temperature = pick.params, temperature_of(pick.params)
        counts.append(params.top_k if temperature and 0 < params.top_k < logits.shape[1] else 0)
        margins.append(temperature * math.log(params.min_p) if temperature and params.min_p else -math.inf)
    if not any(counts) and max(margins) == -math.inf:
        return None
    largest = logits.topk(max(counts) or 1).values
    rows, top_k = backend.upload(torch.tensor([[row for row, _ in picks], counts]))
    by_count = largest[rows, (top_k - 1).clamp(min=0)].masked_fill(top_k == 0, -math.inf)
    return torch.maximum(by_count, largest[rows, 0] + backend.upload(torch.tensor(margins)))
