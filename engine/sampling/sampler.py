"""Chooses tokens from logits. It keeps no state, so a sequence samples the same wherever it resumes.

Everything here works on one row at a time, which keeps a row's result free of its neighbours.
"""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvferry.engine.plan import Pick, Sample
from kvferry.engine.request import TokenLogprobs
from kvferry.engine.sampling.params import SamplingParams
from kvferry.kernels.contract import Backend
from kvferry.kernels.operands import Draw

GREEDY_BELOW = 1e-5  # temperature
SMALLEST_TOP_P = 1e-9  # a smaller one keeps only the likeliest token
HOTTEST = 1e30  # temperature that float32 still holds
BIAS_OF_BITS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


def sample(backend: Backend, logits: Tensor, picks: Sequence[tuple[int, Pick]]) -> list[Sample]:
    """Each pick comes with its row of `logits`, which is changed in place. Picks that share a row share settings."""
    raw: dict[int, Tensor] = {}
    floors: dict[int, float] = {}
    draws = []
    for row, pick in picks:
        params = pick.params
        temperature = temperature_of(params)
        if row not in floors:
            if params.logprobs is not None:
                raw[row] = logits[row].log_softmax(-1)
            if pick.banned or pick.allowed or params.logit_bias or params.has_penalties:
                adjust(logits[row], pick)
            floors[row] = _floor(logits[row], pick, temperature) if temperature else -math.inf
        draws.append(Draw(row, temperature, noise_key(pick) if temperature else 0, floors[row], params.top_p))
    tokens = backend.draw(logits, draws)
    return [
        Sample(token, describe(raw[row], token, pick.params.logprobs or 0) if row in raw else None)
        for (row, pick), token in zip(picks, tokens, strict=True)
    ]


def describe(logprobs: Tensor, token: int, top: int) -> TokenLogprobs:
    on_host = logprobs.cpu().numpy()
    values, ids = logprobs.topk(min(top, len(logprobs)))
    rank = 1 + int(np.count_nonzero(on_host > on_host[token]))
    return TokenLogprobs(token, float(on_host[token]), rank, list(zip(ids.tolist(), values.tolist(), strict=True)))


def temperature_of(params: SamplingParams) -> float:
    greedy = params.temperature < GREEDY_BELOW or params.top_p < SMALLEST_TOP_P
    return 0.0 if greedy else min(params.temperature, HOTTEST)


def noise_key(pick: Pick) -> int:
    message = struct.pack("<qII", pick.params.seed, pick.choice, pick.generated)
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")


def adjust(logits: Tensor, pick: Pick) -> None:
    params = pick.params
    if params.logit_bias:
        logits[list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:
        seen = torch.tensor(list(set(pick.history)), device=logits.device)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / params.repetition_penalty, values * params.repetition_penalty)
    if pick.generated and (params.presence_penalty or params.frequency_penalty):
        counts = Counter(pick.history[-pick.generated :])
        penalties = [params.presence_penalty + params.frequency_penalty * count for count in counts.values()]
        logits[list(counts)] -= logits.new_tensor(penalties)
    if pick.banned:
        logits[list(pick.banned)] = -math.inf
    if pick.allowed:
        bias = BIAS_OF_BITS.take(np.frombuffer(pick.allowed, np.uint8), axis=0).reshape(-1)[: len(logits)]
        if logits.is_cpu:  # numpy: torch's threads would spin on our cores afterwards
            np.add(logits.numpy(), bias, out=logits.numpy())
        else:
            logits += torch.from_numpy(bias).to(logits.device)


def _floor(logits: Tensor, pick: Pick, temperature: float) -> float:
    """The lowest logit that `top_k` and `min_p` let through."""
    top_k, min_p = pick.params.top_k if 0 < pick.params.top_k < len(logits) else 0, pick.params.min_p
    if not (top_k or min_p):
        return -math.inf
    largest = logits.topk(top_k or 1).values
    by_probability = float(largest[0]) + temperature * math.log(min_p) if min_p else -math.inf
    return max(float(largest[-1]) if top_k else -math.inf, by_probability)
