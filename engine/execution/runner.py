"""One rank: its shard of the model, its KV store and swap space, and the steps that it runs on them."""

from itertools import accumulate, groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvferry.engine.cache.layout import HOLE, CacheLayout
from kvferry.engine.cache.messages import Copy
from kvferry.engine.errors import ConfigError
from kvferry.engine.execution.sizing import HEAD_ROWS, kv_memory, size_cache
from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.models.decoder import Decoder
from kvferry.engine.models.loader import load_weights
from kvferry.engine.plan import Chunk, Outcome, Plan
from kvferry.engine.sampling.sampler import describe, sample
from kvferry.kernels.collective import ALONE, Rendezvous
from kvferry.kernels.devices import DeviceMissing, device_memory, open_backend
from kvferry.kernels.operands import Batch
from kvferry.kernels.pages import zeroed

SWAP_BYTES_AT_ONCE = 32 << 20


class Runner:
    def __init__(self, blueprint: Blueprint, group: Rendezvous = ALONE) -> None:
        settings = blueprint.settings
        self.blueprint, self.shard = blueprint, blueprint.shards[group.rank]
        try:
            self.backend = open_backend(blueprint.device, settings.attention_backend, settings.threads, group)
        except DeviceMissing as error:
            raise ConfigError(str(error)) from None
        self._kv_memory = kv_memory(blueprint, device_memory(self.backend.device, group.local_size))
        size_cache(blueprint, self._kv_memory, quiet=True)  # refuse what can't work before any download
        self._weights = load_weights(blueprint, self.shard, self.backend)

    def kv_memory(self) -> int:
        return self._kv_memory

    def allocate(self, layout: CacheLayout, max_model_len: int) -> None:
        blueprint, shape = self.blueprint, self.blueprint.kv_shape(self.shard)
        self.store = self.backend.new_store(shape, layout.num_blocks)
        self._swap = zeroed((max(1, layout.num_swap_blocks), *shape.portable), shape.dtype)
        self._decoder = Decoder(blueprint, self.shard, self.backend, self._weights, self.store, max_model_len)
        forward = self._decoder.forward
        self._forward = forward if blueprint.settings.enforce_eager else self.backend.compile(forward, layout.chunk)

    def run(self, plan: Plan) -> Outcome:
        """Only rank 0 samples; the others return an empty outcome."""
        self._move(plan.copies)
        outcome = Outcome([], [])
        if not plan.chunks:
            return outcome
        hidden = self._forward(_batch(plan.chunks))
        rows = sorted({pick.row for pick in plan.picks} | {score.row for score in plan.scores})
        for start in range(0, len(rows), HEAD_ROWS):
            wanted = rows[start : start + HEAD_ROWS]
            logits = self._decoder.logits(_select(hidden, wanted))
            if self.shard.rank == 0:
                place = {row: index for index, row in enumerate(wanted)}
                for row, token, top in plan.scores:
                    if row in place:
                        outcome.scores.append(describe(logits[place[row]].log_softmax(-1), token, top))
                if picks := [(place[pick.row], pick) for pick in plan.picks if pick.row in place]:
                    outcome.samples.extend(sample(self.backend, logits, picks))
        return outcome

    def export(self, blocks: list[int]) -> NDArray[np.uint8]:
        """This rank's heads in the portable layout. As bytes: they cross processes faster than a tensor does."""
        return self.store.export_blocks(blocks).view(torch.uint8).numpy()

    def close(self) -> None:
        self.backend.close()

    def _move(self, copies: list[Copy]) -> None:
        most = max(1, SWAP_BYTES_AT_ONCE // self.store.shape.block_bytes)
        for kind, alike in groupby(copies, lambda copy: copy.kind):
            run = list(alike)
            for start in range(0, len(run), most):
                _, sources, targets, data = map(list, zip(*run[start : start + most], strict=True))
                if kind == "copy":
                    self.store.copy(sources, targets)
                elif kind == "swap_out":
                    self._swap[targets] = self.store.export_blocks(sources)
                elif kind == "swap_in":
                    self.store.import_blocks(targets, self._swap[sources])
                else:
                    heads = self.shard.kv_heads
                    own = np.stack([block[..., heads.start : heads.stop, :] for block in data])
                    self.store.import_blocks(targets, torch.from_numpy(own).view(self.store.shape.dtype))


def _batch(chunks: list[Chunk]) -> Batch:
    width = max(len(table) for chunk in chunks for table in chunk.tables)
    tables = np.full((len(chunks[0].tables), len(chunks), width), HOLE, np.int32)
    token_ids: list[int] = []
    positions: list[int] = []
    for sequence, chunk in enumerate(chunks):
        token_ids += chunk.token_ids
        positions += range(chunk.start, chunk.start + len(chunk.token_ids))
        for group, table in enumerate(chunk.tables):
            tables[group, sequence, : len(table)] = table
    starts = [0, *accumulate(len(chunk.token_ids) for chunk in chunks)]
    return Batch(np.array(token_ids, np.int32), np.array(positions, np.int32), np.array(starts, np.int32), tables)


def _select(hidden: Tensor, rows: list[int]) -> Tensor:
    if rows[-1] - rows[0] + 1 == len(rows):
        return hidden[rows[0] : rows[-1] + 1]
    return torch.stack([hidden[row] for row in rows])
