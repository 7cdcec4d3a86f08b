"""A model's ranks as threads on the reference, since starting processes takes seconds."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from kvferry.engine.loading.loader import load_weights
from kvferry.engine.models.decoder import Decoder
from kvferry.engine.models.shard import Shard
from kvferry.kernels.operands import Batch
from kvferry.kernels.reference.backend import ReferenceBackend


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


def _logprobs(resolved, shard, backend, tokens):
    groups, state = len(resolved.groups.specs), resolved.state_shape(shard)
    stores = [backend.new_store(shape, groups) for shape in resolved.kv_shapes(shard)]
    states = state and backend.new_state_store(state, 1)
    decoder = Decoder(resolved.spec, shard, backend, load_weights(resolved, shard, backend), stores, 16, states)
    arrays = tokens, range(16), [0, 16], [[[group]] for group in range(groups)]
    batch = Batch(*(np.array(each, np.int32) for each in arrays), None, np.array([-1]), np.full((2, 16), -1))
    return decoder.logits(decoder.forward(batch)).log_softmax(-1)


def logprobs_of_ranks(resolved, tokens, ranks, even=False):
    """[rank, position, vocabulary], for 16 tokens."""
    parts, barrier = [None] * ranks, threading.Barrier(ranks, timeout=60)
    with ThreadPoolExecutor(ranks) as pool:
        jobs = [
            pool.submit(_logprobs, resolved, Shard(rank, ranks, even), ThreadRank(rank, parts, barrier), tokens)
            for rank in range(ranks)
        ]
    return torch.stack([job.result() for job in jobs])
