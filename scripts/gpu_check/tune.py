"""Times our attention kernel with each size of tile, and keeps the quickest in this card's table."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import product

import numpy as np
import torch
from torch import Tensor

from gpu_check.shapes import SHAPES, save_config
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.settings import EngineSettings
from kvferry.kernels.contract import Placement
from kvferry.kernels.cuda.attention.tiles import Heads, Phase, Tiles, save_table, table_path
from kvferry.kernels.cuda.attention.triton import TritonAttention
from kvferry.kernels.cuda.backend import CudaBackend
from kvferry.kernels.operands import AttentionLayer, Batch, KVShape
from kvferry.kernels.registry import BUILT_IN, WORK_LISTS
from kvferry.kernels.selftest.verdicts import forget_all
from kvferry.kernels.trial import TOLERANCE, Case, expect_close

# A step is (sequences, the tokens of each, how many of them are new). The first of each phase is timed.
Step = tuple[int, int, int]
STEPS: dict[Phase, list[Step]] = {"prefill": [(1, 4096, 2048)], "decode": [(64, 2048, 1), (2, 2048, 3)]}
CANDIDATES: dict[Phase, list[Tiles]] = {
    "prefill": [
        Tiles(rows, keys, warps, stages)
        for (rows, warps), keys, stages in product(((64, 4), (128, 4), (128, 8)), (32, 64, 128), (2, 3, 4))
    ],
    "decode": [Tiles(16, keys, warps, stages) for keys, warps, stages in product((32, 64, 128), (2, 4), (2, 3, 4))],
}
CALLS = 20
LEAST_GAIN = 1.02  # a smaller one may be noise


def tune(backend: CudaBackend, case: Case, capped: bool) -> None:
    """Fills the back end's table for these heads."""
    attention = backend.attention
    assert isinstance(attention, TritonAttention)
    itemsize = max(case.dtype.itemsize, (case.kv_dtype or case.dtype).itemsize)
    heads = Heads(case.heads // case.kv_heads, case.head_dim, itemsize, capped)
    for phase, steps in STEPS.items():
        key, default = heads.key(phase), heads.default(phase, backend.streams.capability)
        calls = [_call(backend, case, capped, step) for step in steps]
        attention.table[key] = default
        expected = [call().float().cpu() for call in calls]
        at_first = _seconds(calls[0], backend)
        times = {default: at_first / LEAST_GAIN}
        for tiles in CANDIDATES[phase]:
            attention.table[key] = tiles
            try:
                for call, result in zip(calls, expected, strict=True):
                    expect_close(call().float().cpu(), result, TOLERANCE[case.dtype])
            except Exception as error:  # most often, the tile is too large for the card
                print(f"skipped  {key}, {tiles}: {type(error).__name__}")
            else:
                times.setdefault(tiles, _seconds(calls[0], backend))
        best = attention.table[key] = min(times, key=times.__getitem__)
        gain = "the default" if best == default else f"{at_first / times[best]:.2f} times the default's speed"
        print(f"tuned    {key}: {best}, {gain}")


def _call(backend: CudaBackend, case: Case, capped: bool, step: Step) -> Callable[[], Tensor]:
    sequences, tokens, new = step
    shape = KVShape(1, case.block_size, case.kv_heads, case.head_dim, case.kv_dtype or case.dtype)
    blocks = sequences * -(-tokens // case.block_size)
    store, device = backend.new_store(shape, blocks), backend.device
    contents = torch.randn(2, blocks * case.block_size, case.kv_heads, case.head_dim, device=device)
    store.write(0, contents[0], contents[1], torch.arange(contents.shape[1]))
    positions = np.tile(np.arange(tokens - new, tokens, dtype=np.int32), sequences)
    tables = np.random.default_rng(0).permutation(blocks).astype(np.int32).reshape(1, sequences, -1)
    batch = Batch(positions, positions, np.arange(sequences + 1, dtype=np.int32) * new, tables)
    queries = 4 * torch.randn(batch.rows, case.heads * case.head_dim, dtype=case.dtype, device=device)
    layer = AttentionLayer(0, 0, case.heads, case.head_dim**-0.5, soft_cap=50.0 if capped else None)
    return lambda: backend.attention(queries, store, layer, batch)


def _seconds(call: Callable[[], Tensor], backend: CudaBackend) -> float:
    """The best of three rounds."""
    times = []
    for _ in range(3):
        call()
        torch.get_device_module(backend.device).synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        torch.get_device_module(backend.device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def _kinds(model: str) -> Iterable[tuple[Case, bool]]:
    with tempfile.TemporaryDirectory() as folder:
        settings = EngineSettings.parse({"device": "cuda", "load_format": "dummy"})
        resolved = ResolvedConfig.of(save_config(model, folder) if model in SHAPES else model, settings)
    needs = resolved.needs(resolved.shards[0])
    return product(map(Case.of, needs.each_shape), {capped for _, capped in needs.masks})


def main(_device: str, model: str) -> None:
    candidate = next(each for each in BUILT_IN if each.name == "triton")
    backend = candidate.open(Placement(options=(WORK_LISTS.name,), strict=True))
    assert isinstance(backend, CudaBackend) and isinstance(backend.attention, TritonAttention)
    for case, capped in _kinds(model):
        tune(backend, case, capped)
        forget_all()  # the next start tests the new tiles
        save_table(backend.streams.card, backend.attention.table)
    print(f"         The table is {table_path(backend.streams.card)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
