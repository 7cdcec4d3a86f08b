"""Chooses a batch's tokens from its logits, on any back end.

It keeps no state, so a sequence samples the same wherever it resumes. A row's result doesn't depend on its neighbours.
Nothing is read back from the device until the returned function is called.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Collection, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

from kvferry.engine.params import SamplingParams
from kvferry.engine.plan import Sample, SamplingMetadata
from kvferry.engine.request import TokenLogprobs
from kvferry.kernels.contract import Backend
from kvferry.kernels.operands import Draw

GREEDY_BELOW = 1e-5  # temperature
HOTTEST = 1e30  # temperature that float32 still holds
SMALLEST_TOP_P = 1e-9  # a smaller one keeps only the likeliest token


class Sampler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def sample(
        self, logits: Tensor, samplings: Sequence[SamplingMetadata]
    ) -> tuple[Tensor, Callable[[], list[Sample]]]:
        """Returns the tokens on the device, and a function that waits for the samples. It changes `logits`.

        The choices of one prompt share their first row, and so their settings.
        """
        scored = {n: each for n, each in enumerate(samplings) if each.params.logprobs is not None}
        if scored:
            unadjusted, places = self._rows(logits, [each.row for each in scored.values()])
            logprobs = unadjusted.log_softmax(-1)
        self._adjust(logits, {each.row: each for each in samplings}.values())
        tokens = self._backend.queue_draws(logits, list(map(_draw, samplings)), self._floors(logits, samplings))
        on_host = self._backend.download(tokens)
        descriptions: Callable[[], list[TokenLogprobs]] = list
        if scored:
            chosen, tops = tokens[self._upload(list(scored))], [each.params.logprobs or 0 for each in scored.values()]
            descriptions = self._describe(logprobs, places, chosen, tops)

        def wait() -> list[Sample]:
            described = dict(zip(scored, descriptions(), strict=True))
            return [Sample(token, described.get(number)) for number, token in enumerate(on_host().tolist())]

        return tokens, wait

    def score(self, logits: Tensor, tokens: list[int], tops: list[int]) -> Callable[[], list[TokenLogprobs]]:
        """The logprob of a given token in each row, with that many of the likeliest."""
        return self._describe(logits.log_softmax(-1), list(range(len(logits))), self._upload(tokens), tops)

    def _describe(
        self, logprobs: Tensor, rows: list[int], tokens: Tensor, tops: list[int]
    ) -> Callable[[], list[TokenLogprobs]]:
        download, places = self._backend.download, self._upload(rows)
        own = logprobs[places, tokens]
        if len(rows) == len(logprobs):
            ranks = (logprobs > own[:, None]).sum(-1)
        else:  # in parts, since many choices may share a row
            parts = zip(places.split(len(logprobs)), own.split(len(logprobs)), strict=True)
            ranks = torch.cat([(logprobs[some] > values[:, None]).sum(-1) for some, values in parts])
        columns = [download(each) for each in (tokens, own, ranks + 1)]
        # For each count apart: which of two equals comes first depends on the count.
        best = {top: list(map(download, logprobs.topk(min(top, logprobs.shape[1])))) for top in set(tops)}

        def wait() -> list[TokenLogprobs]:
            likeliest = {top: (ids().tolist(), values().tolist()) for top, (values, ids) in best.items()}
            pairs = [
                list(zip(*(each[row] for each in likeliest[top]), strict=True))
                for row, top in zip(rows, tops, strict=True)
            ]
            return list(map(TokenLogprobs, *(each().tolist() for each in columns), pairs))

        return wait

    def _adjust(self, logits: Tensor, samplings: Collection[SamplingMetadata]) -> None:
        """Each kind of change is one operation on all the rows that want it."""
        flat, width = logits.view(-1), logits.shape[1]
        if biased := [each for each in samplings if each.params.logit_bias]:
            places = _places(biased, [each.params.logit_bias for each in biased], width)
            biases = [bias for each in biased for bias in each.params.logit_bias.values()]
            flat[self._upload(places)] += self._upload(biases, np.float32)
        if repeating := [each for each in samplings if each.params.repetition_penalty != 1]:
            # A token that occurs twice gets the same value written twice.
            seen = self._upload(_places(repeating, [each.history for each in repeating], width))
            by_row = np.ones(len(logits))
            by_row[[each.row for each in repeating]] = [each.params.repetition_penalty for each in repeating]
            values, penalties = flat[seen], self._upload(by_row, np.float32)[seen // width]
            flat[seen] = torch.where(values > 0, values / penalties, values * penalties)
        if counted := [each for each in samplings if each.generated and any(_count_penalties(each.params))]:
            replies = [each.history[-each.generated :] for each in counted]
            places, counts = np.unique(_places(counted, replies, width), return_counts=True)
            by_row = np.zeros((len(logits), 2))
            by_row[[each.row for each in counted]] = [_count_penalties(each.params) for each in counted]
            presence, frequency = by_row[places // width].T
            flat[self._upload(places)] -= self._upload(presence + frequency * counts, np.float32)
        if banning := [each for each in samplings if each.banned]:
            flat.index_fill_(0, self._upload(_places(banning, [each.banned for each in banning], width)), -math.inf)
        if masks := {each.row: each.allowed for each in samplings if each.allowed}:
            self._backend.apply_token_masks(logits, masks)

    def _floors(self, logits: Tensor, samplings: Sequence[SamplingMetadata]) -> Tensor | None:
        """For each sampling, the lowest logit that `top_k` and `min_p` let through."""
        cut = {}
        for number, each in enumerate(samplings):
            params, temperature = each.params, _temperature(each.params)
            top_k = params.top_k if 0 < params.top_k < logits.shape[1] else 0
            if temperature and (top_k or params.min_p):
                cut[number] = top_k, temperature * math.log(params.min_p) if params.min_p else -math.inf
        if not cut:
            return None
        counts, margins = zip(*cut.values(), strict=True)
        some, places = self._rows(logits, [samplings[number].row for number in cut])
        largest = some.topk(max(counts) or 1).values
        numbers, rows, top_ks = self._upload([list(cut), places, counts])
        by_count = largest[rows, (top_ks - 1).clamp(min=0)].masked_fill(top_ks == 0, -math.inf)
        floors = torch.maximum(by_count, largest[rows, 0] + self._upload(margins, np.float32))
        return floors.new_full((len(samplings),), -math.inf).index_copy_(0, numbers, floors)

    def _rows(self, logits: Tensor, rows: list[int]) -> tuple[Tensor, list[int]]:
        """Only these rows, each once, and where each of `rows` lies among them."""
        place = {row: index for index, row in enumerate(sorted(set(rows)))}
        some = logits if len(place) == len(logits) else logits[self._upload(list(place))]
        return some, [place[row] for row in rows]

    def _upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        return self._backend.upload(torch.from_numpy(np.asarray(values, dtype)))


def _draw(sampling: SamplingMetadata) -> Draw:
    params = sampling.params
    if not (temperature := _temperature(params)):
        return Draw(sampling.row)
    message = struct.pack("<qII", params.seed, sampling.choice, sampling.generated)
    key = int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")
    return Draw(sampling.row, temperature, key, top_p=params.top_p)


def _temperature(params: SamplingParams) -> float:
    greedy = params.temperature < GREEDY_BELOW or params.top_p < SMALLEST_TOP_P
    return 0.0 if greedy else min(params.temperature, HOTTEST)


def _count_penalties(params: SamplingParams) -> tuple[float, float]:
    return params.presence_penalty, params.frequency_penalty


def _places(samplings: list[SamplingMetadata], tokens: Sequence[Collection[int]], width: int) -> NDArray[np.int64]:
    """Where each sampling's tokens lie in the flattened logits."""
    starts = np.repeat([each.row * width for each in samplings], list(map(len, tokens)))
    places: NDArray[np.int64] = starts + np.fromiter(chain.from_iterable(tokens), np.int64, len(starts))
    return places
