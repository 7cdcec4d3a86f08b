"""Every later family's split over ranks. The ranks are threads here, since starting processes takes seconds."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvferry.engine.loading.loader import load_weights
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.models.decoder import Decoder
from kvferry.engine.models.shard import Shard
from kvferry.engine.settings import EngineSettings
from kvferry.kernels.operands import Batch
from kvferry.kernels.reference.backend import ReferenceBackend
from support.models import LATER, expected_logprobs, judge, random_prompt, tiny

TOKENS = random_prompt(16)["prompt_token_ids"]


class ThreadRank(ReferenceBackend):
    def __init__(self, rank, parts, barrier):
        super().__init__()
        self.rank, self.parts, self.barrier = rank, parts, barrier

    def all_reduce(self, x, add_to=None):
        self.parts[self.rank] = x
        self.barrier.wait()
        total = torch.stack(self.parts).sum(0)
        self.barrier.wait()
        return super().all_reduce(total, add_to)


def logprobs(resolved, shard, backend):
    groups, state = len(resolved.groups.specs), resolved.state_shape(shard)
    stores = [backend.new_store(shape, groups) for shape in resolved.kv_shapes(shard)]
    states = state and backend.new_state_store(state, 1)
    decoder = Decoder(resolved.spec, shard, backend, load_weights(resolved, shard, backend), stores, 16, states)
    arrays = TOKENS, range(16), [0, 16], [[[group]] for group in range(groups)]
    batch = Batch(*(np.array(each, np.int32) for each in arrays), None, np.array([-1]), np.full((2, 16), -1))
    return decoder.logits(decoder.forward(batch)).log_softmax(-1)


@pytest.mark.parametrize("name", LATER)
def test_each_rank_gets_the_logits_of_transformers(name):
    resolved, expected = (
        ResolvedConfig.of(str(tiny(name)), EngineSettings()),
        expected_logprobs(judge(tiny(name)), TOKENS),
    )
    for ranks, even in ((2, False), (2, True), (3, False)):
        parts, barrier = [None] * ranks, threading.Barrier(ranks, timeout=60)
        with ThreadPoolExecutor(ranks) as pool:
            jobs = [
                pool.submit(logprobs, resolved, Shard(rank, ranks, even), ThreadRank(rank, parts, barrier))
                for rank in range(ranks)
            ]
        assert max((job.result() - expected).abs().max() for job in jobs) < 1e-3
