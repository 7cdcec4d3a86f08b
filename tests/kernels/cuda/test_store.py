import random

import pytest
import torch

from kvferry.kernels.cuda import block_copier, store
from kvferry.kernels.cuda.store import CudaStateStore, CudaStore
from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.operands import KVShape, StateShape
from support.gpu import CPU, Lane, LateStreams, Mark

SHAPE = KVShape(3, 16, 2, 4, torch.float16)
BLOCKS = 30


@pytest.fixture(autouse=True)
def small_stages(monkeypatch):
    monkeypatch.setattr(block_copier, "STAGE_BYTES", 4 * SHAPE.block_bytes)
    monkeypatch.setattr(store, "SLAB_BYTES", 10 * SHAPE.block_bytes)


def contents(count, seed=0):
    return torch.randn(count, *SHAPE.portable, generator=torch.Generator().manual_seed(seed)).half()


def shuffle_blocks(seed):
    """Random moves on streams that run late, beside the same moves on plain tensors."""
    choose, expected, swapped = random.Random(seed), contents(BLOCKS), {}
    with LateStreams(seed) as streams:
        ours = CudaStore(SHAPE, BLOCKS, streams)
        swap = ours.new_swap(25)
        ours.import_blocks(range(BLOCKS), expected.clone())
        for step in range(30):
            count, kind = choose.randint(1, 11), choose.choice(["out", "out", "in", "in", "copy", "import", "export"])
            blocks = choose.sample(range(BLOCKS), 2 * count)
            blocks, others = blocks[:count], blocks[count:]
            if kind == "out":
                places = choose.sample(range(25), count)
                swap.swap_out(blocks, places)
                swapped |= zip(places, expected[blocks], strict=True)
            elif kind == "in" and len(swapped) >= count:
                places = choose.sample(sorted(swapped), count)
                swap.swap_in(places, blocks)
                expected[blocks] = torch.stack([swapped[place] for place in places])
            elif kind == "copy":
                ours.copy(blocks, others)
                expected[others] = expected[blocks]
            elif kind == "import":
                expected[blocks] = data = contents(count, step + 1)
                ours.import_blocks(blocks, data)
                data.zero_()  # the caller may reuse it at once
            else:
                assert torch.equal(ours.export_blocks(blocks), expected[blocks])
        assert torch.equal(ours.export_blocks(range(BLOCKS)), expected)


def test_blocks_arrive_whole_however_late_either_stream_runs():
    for seed in range(15):
        shuffle_blocks(seed)


@pytest.mark.parametrize(("owner", "wait"), [(Lane, "wait_stream"), (Lane, "wait_event"), (Mark, "synchronize")])
def test_the_late_streams_notice_a_missing_wait(monkeypatch, owner, wait):
    if wait == "wait_event":
        monkeypatch.setattr(Lane, "wait_stream", lambda lane, other: lane.work.append(lane.streams.mark(other)))
    monkeypatch.setattr(owner, wait, lambda *_: None)
    with pytest.raises(AssertionError):
        for seed in range(15):
            shuffle_blocks(seed)


def test_scattered_blocks_swap_in_few_large_transfers_and_the_host_never_waits(monkeypatch):
    monkeypatch.setattr(Mark, "synchronize", lambda _: pytest.fail("the host waited"))
    with LateStreams(0) as streams:
        swap = CudaStore(SHAPE, BLOCKS, streams).new_swap(25)
        swap.swap_out([29, 3, 17, 8, 0, 21, 12, 5], [7, 6, 5, 4, 3, 2, 1, 0])
        swap.swap_in([0, 2, 4, 6, 1, 3, 5, 7], [1, 9, 2, 28, 4, 14, 7, 20])
    assert streams.crossings == [4 * SHAPE.block_bytes] * 4


def test_state_slots_arrive_whole_though_each_spans_stages_and_slabs(monkeypatch):
    shape = StateShape(5, 2, 4, 4, 4, 4)
    monkeypatch.setattr(block_copier, "STAGE_BYTES", shape.slot_bytes * 2 // 5)
    monkeypatch.setattr(store, "SLAB_BYTES", shape.slot_bytes * 3 // 5)
    data = torch.randn(4, *shape.portable)
    for seed in range(5):
        with LateStreams(seed) as streams:
            states = CudaStateStore(shape, 4, streams)
            swap = states.new_swap(3)
            states.import_slots(range(4), data)
            with monkeypatch.context() as patch:
                patch.setattr(Mark, "synchronize", lambda _: pytest.fail("the host waited"))
                swap.swap_out([3, 0], [0, 2])
                swap.swap_in([2, 0], [3, 1])
            assert torch.equal(states.export_slots(range(4)), data[[0, 3, 2, 0]])


def test_swap_goes_on_unpinned_when_no_more_can_be_pinned(monkeypatch, caplog):
    streams, data = Streams(CPU), contents(BLOCKS)
    ours = CudaStore(SHAPE, BLOCKS, streams)
    ours.import_blocks(range(BLOCKS), data)

    def pinned(size, dtype):
        if dtype == SHAPE.dtype:
            raise RuntimeError("CUDA error: out of memory")
        return torch.empty(size, dtype=dtype)

    monkeypatch.setattr(streams, "pinned", pinned)
    swap = ours.new_swap(25)
    swap.swap_out([1, 2], [3, 24])
    swap.swap_in([3, 24], [8, 9])
    assert torch.equal(ours.export_blocks([8, 9]), data[1:3])
    assert len(caplog.records) == 1 and "pinned" in caplog.text


def test_the_pages_are_zeroed_and_contiguous_as_the_libraries_need():
    for pages in CudaStore(SHAPE, BLOCKS, Streams(CPU)).pages(1)[:2]:
        assert pages.shape == (BLOCKS + 1, 16, 2, 4) and pages.is_contiguous() and not pages.any()
