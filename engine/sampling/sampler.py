"""Chooses a batch's tokens from its logits, on any back end.

A row's result doesn't depend on its neighbours. What it keeps of the decode batch follows from each sequence's request
and tokens, so a sequence samples the same wherever it resumes. Nothing is read back from the device until the returned
function is called.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, repeat

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

from kvferry.engine.params import SamplingParams
from kvferry.engine.plan import Decodes, Draft, Joined, Sample, SamplingMetadata
from kvferry.engine.request import TokenLogprobs
from kvferry.engine.sampling.token_counts import NO_PENALTIES, TokenCounts
from kvferry.kernels.contract import Backend
from kvferry.kernels.operands import Draws

GREEDY_BELOW = 1e-5  # temperature
HOTTEST = 1e30  # temperature that float32 still holds
SMALLEST_TOP_P = 1e-9  # a smaller one keeps only the likeliest token
LARGEST_COUNT = 1 << 31  # of tokens, above any vocabulary
EMPTY_HASH = hashlib.blake2b(digest_size=8)
KEY_BYTES = 16  # the first of a row's settings, from which its noise is derived

# What is read for every sampled row. `logprobs` is -1 for none, and `margin` is min_p as a distance from the top logit.
SETTINGS = np.dtype(
    [
        *(("seed", "<i8"), ("choice", "<u4"), ("generated", "<i4"), ("top_k", "i8"), ("logprobs", "i8")),
        *(("temperature", "f8"), ("top_p", "f8"), ("margin", "f8"), ("penalties", "f8", 3)),
    ]
)


class Sampler:
    def __init__(self, backend: Backend, size: int = 0, counts: TokenCounts | None = None) -> None:
        """`size` is that of the decode batch. Without `counts`, no sequence with a penalty may join it."""
        self._backend, self._counts = backend, counts
        self._settings = np.zeros(size, SETTINGS)
        self._adjusted: dict[int, Joined] = {}  # those with a bias or with min_tokens

    def join(self, joined: Sequence[Joined], carried: Tensor | None) -> None:
        """Note the sequences that are new to the decode batch. `carried` has the tokens of the step before."""
        for each in joined:
            # A row's position, added to this, gives the length of its reply.
            self._settings[each.number] = _settings(each.params, each.choice, 1 - each.prompt_length)
            self._adjusted.pop(each.number, None)
            if each.params.logit_bias or each.params.min_tokens:
                self._adjusted[each.number] = each
        if penalized := [each for each in joined if each.params.has_penalties]:
            assert self._counts
            self._counts.reset(penalized, carried)

    def sample(
        self, logits: Tensor, samplings: Sequence[SamplingMetadata], decodes: Decodes | None = None
    ) -> tuple[Tensor, Callable[[], list[Sample]]]:
        """Returns the tokens on the device, and a function that waits for the samples. It changes `logits`.

        The decodes have the first rows. The choices of one prompt share their first row, and so their settings.
        """
        numbers = np.array(decodes.numbers if decodes else [], np.int64)
        count, settings = len(numbers), np.empty(len(numbers) + len(samplings), SETTINGS)
        settings[:count] = self._settings[numbers]
        settings["generated"][:count] += np.array(decodes.positions if decodes else [], np.int32)
        if samplings:
            settings[count:] = [_settings(each.params, each.choice, each.generated) for each in samplings]
        rows = [*range(count), *(each.row for each in samplings)]

        if scored := np.flatnonzero(settings["logprobs"] >= 0).tolist():
            unadjusted, places = self._rows(logits, [rows[number] for number in scored])
            logprobs = unadjusted.log_softmax(-1)
        changing = [*self._adjustments(numbers, settings), *{each.row: each for each in samplings}.values()]
        if changing:
            self._adjust(logits, changing)
        counted = self._penalize(logits, numbers, settings["penalties"][:count])
        tokens = self._backend.queue_draws(logits, _draws(rows, settings), self._floors(logits, rows, settings))
        on_host = self._backend.download(tokens)
        if self._counts and counted is not None:
            self._counts.add(counted[1], tokens[counted[0]])
        descriptions: Callable[[], list[TokenLogprobs]] = list
        if scored:
            tops = settings["logprobs"][scored].tolist()
            descriptions = self._describe(logprobs, places, tokens[self._upload(scored)], tops)

        def wait() -> list[Sample]:
            described: list[TokenLogprobs | None] = [None] * len(rows)
            for number, description in zip(scored, descriptions(), strict=True):
                described[number] = description
            # Not through the class, which would take a call into Python for each.
            return list(map(tuple.__new__, repeat(Sample), zip(on_host().tolist(), described, strict=True)))

        return tokens, wait

    def draft(self, logits: Tensor, samplings: Sequence[SamplingMetadata]) -> list[Draft]:
        """A token from each row, with the noise that the target will have there: they then agree more often."""
        settings = np.array([_settings(each.params, each.choice, each.generated) for each in samplings], SETTINGS)
        rows = list(range(len(samplings)))
        self._adjust(logits, samplings)
        drawn = self._backend.queue_draws(logits, _draws(rows, settings), self._floors(logits, rows, settings))
        tokens = drawn.clamp(0, logits.shape[1] - 1)  # logits that have overflowed may give anything
        size = 1 if logits.is_cpu else len(logits)  # row by row, or torch's threads would spin on our cores afterwards
        parts = zip(logits.split(size), tokens[:, None].split(size), strict=True)
        chances = torch.cat([some.softmax(-1).gather(1, own) for some, own in parts]).flatten().nan_to_num(0)
        on_host = [self._backend.download(each) for each in (tokens, chances)]
        return list(map(Draft, *(wait().tolist() for wait in on_host)))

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

    def _adjustments(self, numbers: NDArray[np.int64], settings: NDArray[np.void]) -> Iterator[SamplingMetadata]:
        """The biases and bans of the decodes, which have no history here."""
        for row, number in enumerate(numbers.tolist()) if self._adjusted else ():
            if each := self._adjusted.get(number):
                banned = each.stop_ids if settings["generated"][row] < each.params.min_tokens else frozenset()
                yield SamplingMetadata(row, each.params, each.choice, 0, banned, [])

    def _penalize(self, logits: Tensor, numbers: NDArray[np.int64], penalties: NDArray[np.float64]) -> Tensor | None:
        """Returns the rows of the decodes that have penalties, above their numbers."""
        if not self._counts or not len(rows := np.flatnonzero((penalties != NO_PENALTIES).any(1))):
            return None
        counted = self._upload([rows, numbers[rows]])
        self._counts.penalize(logits, counted[0], counted[1], penalties[rows].T.copy())
        return counted

    def _adjust(self, logits: Tensor, samplings: Collection[SamplingMetadata]) -> None:
        """Each kind of change is one operation on all the rows that want it."""
        flat, width = logits.view(-1), logits.shape[1]
        if biased := [each for each in samplings if each.params.logit_bias]:
            places = _places(biased, [each.params.logit_bias for each in biased], width)
            biases = [bias for each in biased for bias in each.params.logit_bias.values()]
            flat[self._upload(places)] += self._upload(biases, np.float32)
        if repeating := [each for each in samplings if each.history and each.params.repetition_penalty != 1]:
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

    def _floors(self, logits: Tensor, rows: list[int], settings: NDArray[np.void]) -> Tensor | None:
        """For each sampling, the lowest logit that `top_k` and `min_p` let through."""
        counts = np.where(settings["top_k"] < logits.shape[1], settings["top_k"], 0)
        if not len(cut := np.flatnonzero((counts > 0) | (settings["margin"] > -math.inf))):
            return None
        some, places = self._rows(logits, [rows[number] for number in cut.tolist()])
        largest = some.topk(int(counts.max()) or 1).values
        numbers, own, lasts = self._upload(np.stack([cut, np.array(places), counts[cut] - 1]))
        by_count = largest[own, lasts].masked_fill(lasts < 0, -math.inf)
        floors = torch.maximum(by_count, largest[own, 0] + self._upload(settings["margin"][cut], np.float32))
        return floors.new_full((len(rows),), -math.inf).index_copy_(0, numbers, floors)

    def _rows(self, logits: Tensor, rows: list[int]) -> tuple[Tensor, list[int]]:
        """Only these rows, each once, and where each of `rows` lies among them."""
        place = {row: index for index, row in enumerate(sorted(set(rows)))}
        some = logits if len(place) == len(logits) else logits[self._upload(list(place))]
        return some, [place[row] for row in rows]

    def _upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        return self._backend.upload(torch.from_numpy(np.asarray(values, dtype)))


def _settings(params: SamplingParams, choice: int, generated: int) -> tuple[object, ...]:
    """A row of `SETTINGS`."""
    first = (params.seed or 0, choice, generated)
    logprobs = -1 if params.logprobs is None else min(params.logprobs, LARGEST_COUNT)
    penalties = (params.repetition_penalty, *_count_penalties(params))
    if params.temperature < GREEDY_BELOW or params.top_p < SMALLEST_TOP_P:
        return *first, 0, logprobs, 0.0, 1.0, -math.inf, penalties
    temperature, top_k = min(params.temperature, HOTTEST), min(max(params.top_k, 0), LARGEST_COUNT)
    margin = temperature * math.log(params.min_p) if params.min_p else -math.inf
    return *first, top_k, logprobs, temperature, params.top_p, margin, penalties


def _draws(rows: list[int], settings: NDArray[np.void]) -> Draws:
    """A key is a hash of the seed, the choice and the place in the reply."""
    keys, drawn = np.zeros(len(rows), np.uint64), np.flatnonzero(settings["temperature"])
    packed, starts = settings.tobytes(), (drawn * SETTINGS.itemsize).tolist()
    digests = []
    for start in starts:
        state = EMPTY_HASH.copy()  # quicker than a new one
        state.update(packed[start : start + KEY_BYTES])
        digests.append(state.digest())
    keys[drawn] = np.frombuffer(b"".join(digests), "<u8")
    return Draws(np.array(rows), settings["temperature"], keys, np.full(len(rows), -np.inf), settings["top_p"])


def _count_penalties(params: SamplingParams) -> tuple[float, float]:
    return params.presence_penalty, params.frequency_penalty


def _places(samplings: list[SamplingMetadata], tokens: Sequence[Collection[int]], width: int) -> NDArray[np.int64]:
    """Where each sampling's tokens lie in the flattened logits."""
    starts = np.repeat([each.row * width for each in samplings], list(map(len, tokens)))
    places: NDArray[np.int64] = starts + np.fromiter(chain.from_iterable(tokens), np.int64, len(starts))
    return places
