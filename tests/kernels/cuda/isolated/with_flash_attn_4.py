"""The real flash-attn 4: it compiles our calls for an H100, and for the numbers a stand-in takes its kernel's place."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from flash_attn.cute import interface
from torch._subclasses.fake_tensor import FakeTensorMode

from kvferry.kernels.conformance import ALL_CHECKS, Case, Trial
from kvferry.kernels.cuda.attention.flash4 import Flash4Attention
from kvferry.kernels.cuda.staging import Stager
from kvferry.kernels.cuda.store import Pages
from kvferry.kernels.operands import AttentionLayer
from support.gpu import TapedStreams, attend_over_pages, simulated


@pytest.mark.parametrize(("window", "soft_cap"), [(4096, 50.0), (None, None)])
def test_one_compiled_kernel_serves_prefill_prefix_prefill_and_decode(window, soft_cap):
    kernel, compiled = Flash4Attention(Stager(TapedStreams())), interface._flash_attn_fwd.compile_cache.cache
    before = len(compiled)
    with FakeTensorMode():
        keys, values = (torch.empty(99, 16, 16, 128, dtype=torch.bfloat16, device="cuda") for _ in range(2))
        for sequences, rows, most_rows, width in ((1, 512, 512, 32), (100, 512, 413, 512), (1, 1, 1, 16), (256,) * 4):
            sizes = (sequences + 1,), (sequences,), (sequences, width)
            starts, lengths, table = (torch.empty(size, dtype=torch.int32, device="cuda") for size in sizes)
            step = SimpleNamespace(starts=starts, lengths=lengths, pages=[table], most_rows=most_rows)
            queries = keys.new_empty(rows, 32, 128)
            result = kernel.attend(queries, Pages(keys, values), AttentionLayer(0, 0, 32, 0.1, window, soft_cap), step)
            assert (result.shape, result.dtype) == (queries.shape, queries.dtype)
    assert len(compiled) == before + 1


@pytest.mark.parametrize("check", ["prefill", "prefix_prefill", "decode", "capture"])
def test_the_conformance_suite(monkeypatch, check):
    signature = inspect.signature(interface._flash_attn_fwd)

    def forward(*args, **kwargs):
        given = SimpleNamespace(**signature.bind(*args, **kwargs).arguments)
        assert given.causal and given.cu_seqlens_k is None and given.window_size_right in (0, None)
        assert given.cu_seqlens_q.dtype == given.seqused_k.dtype == given.page_table.dtype == torch.int32
        # A query sees the keys from `window_size_left` before its own.
        window = None if given.window_size_left is None else given.window_size_left + 1
        tables = given.cu_seqlens_q, given.seqused_k, given.page_table
        result = attend_over_pages(given.q, given.k, given.v, *tables, given.softmax_scale, window, given.softcap)
        return result, None, None, None, None

    monkeypatch.setattr(interface, "_flash_attn_fwd", forward)
    ALL_CHECKS[check](Trial(simulated(Flash4Attention), Case(4, 2, 8, dtype=torch.float16)))
