"""Penalties for the decode batch on a device that runs ahead of the host, which doesn't know the last tokens yet."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from kvferry.engine.params import SamplingParams
from kvferry.engine.plan import Joined
from kvferry.kernels.contract import Backend

IN_PROMPT = 1 << 30  # set in a token's count, whose lower bits say how often the reply has it
NO_PENALTIES = (1.0, 0.0, 0.0)
ROWS_AT_ONCE = 256  # the temporary tensors take several times these rows' logits

logger = logging.getLogger(__name__)


class TokenCounts:
    """How often each sequence has had each token of the vocabulary."""

    def __init__(self, backend: Backend, size: int, vocab_size: int) -> None:
        self._backend = backend
        self._counts = torch.zeros(size, vocab_size, dtype=torch.int32, device=backend.device)

    def reset(self, joined: Sequence[Joined], carried: Tensor | None) -> None:
        """Count these sequences afresh. `carried` has the tokens of the step before."""
        flat, width = self._counts.view(-1), self._counts.shape[1]
        self._counts.index_fill_(0, self._upload([each.number for each in joined]), 0)
        places = [np.array(each.history, np.int64) + each.number * width for each in joined]
        parts = [np.split(own, [each.prompt_length]) for own, each in zip(places, joined, strict=True)]
        prompts, replies = map(np.concatenate, zip(*parts, strict=True))
        flat.index_fill_(0, self._upload(prompts), IN_PROMPT)
        if len(replies):
            flat.index_add_(0, self._upload(replies), flat.new_ones(len(replies)))
        if unknown := [(each.number, each.carried) for each in joined if each.carried is not None]:
            assert carried is not None
            numbers, samplings = self._upload(np.transpose(unknown).copy())
            self.add(numbers, carried[samplings])

    def add(self, numbers: Tensor, tokens: Tensor) -> None:
        """One more token for each of these sequences."""
        self._counts[numbers, tokens] += 1

    def penalize(self, logits: Tensor, rows: Tensor, numbers: Tensor, penalties: NDArray[np.float64]) -> None:
        """`penalties` is [repetition|presence|frequency, row]. The arithmetic is that of `Sampler._adjust`."""
        if len(rows) > ROWS_AT_ONCE:
            for part in (slice(start, start + ROWS_AT_ONCE) for start in range(0, len(rows), ROWS_AT_ONCE)):
                self.penalize(logits, rows[part], numbers[part], penalties[:, part].copy())
            return
        # The host pays for each operation, so those that no row needs are left out.
        repeats, presences, frequencies = (penalties != np.array(NO_PENALTIES)[:, None]).any(1).tolist()
        repetition, presence = self._upload(penalties[:2, :, None].astype(np.float32)).unbind()
        is_all = len(rows) == len(logits)
        values, counts = logits if is_all else logits.index_select(0, rows), self._counts.index_select(0, numbers)
        if repeats:
            factors = torch.where(counts.bool(), repetition, 1.0)
            torch.where(values > 0, values / factors, values * factors, out=values)
        if frequencies:
            counts &= IN_PROMPT - 1
            exact_presence, frequency = self._upload(penalties[1:, :, None]).unbind()
            values -= (frequency * counts).add_(exact_presence).float().masked_fill_(counts == 0, 0)
        elif presences:
            values.addcmul_(presence, counts.bitwise_and_(IN_PROMPT - 1).bool(), value=-1)
        if not is_all:
            logits.index_copy_(0, rows, values)

    def _upload(self, values: ArrayLike) -> Tensor:
        return self._backend.upload(torch.from_numpy(np.asarray(values)))


def tested_token_counts(backend: Backend, size: int, vocab_size: int) -> TokenCounts | None:
    """None, with a log line, if it doesn't work here. It runs at full size, so that its memory is in the peak."""
    try:
        counts = TokenCounts(backend, size, vocab_size)
        rows = torch.arange(size, device=backend.device)
        logits = torch.full((size, vocab_size), 6.0, device=backend.device)
        joined = [Joined(number, [], SamplingParams(), 0, 2, frozenset(), [0, 1, 1], number) for number in range(size)]
        counts.reset(joined, torch.full_like(rows, 2))
        counts.add(rows, torch.full_like(rows, 2))
        counts.penalize(logits, rows, rows, np.repeat([[2.0], [0.5], [0.25]], size, axis=1))
        counts.penalize(logits, rows, rows, np.repeat([[1.0], [0.5], [0.0]], size, axis=1))
        if (found := logits[:, :4].unique(dim=0).tolist()) == [[3.0, 1.75, 1.5, 6.0]]:
            return counts
        problem = f"it gave the logits {found[0]}"
    except Exception as error:
        problem = f"it raised {error!r}"
    logger.warning("Penalties are counted on the host, which is slower: on the device %s.", problem)
    return None
