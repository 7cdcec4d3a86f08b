"""The real flash-attn 2 down to its compiled module, whose stand-in refuses what csrc/flash_attn/flash_api.cpp does."""

import sys
from types import SimpleNamespace

import pytest
import torch

from kvferry.kernels.conformance import ALL_CHECKS, Case, Trial
from support.gpu import attend_over_pages, simulated


def paged(queries, keys, values, starts, lengths, table, scale, causal, left, right, cap):
    assert queries.dtype == keys.dtype == values.dtype and queries.dtype in (torch.float16, torch.bfloat16)
    assert starts.dtype == lengths.dtype == table.dtype == torch.int32
    assert all(each.stride(-1) == 1 for each in (queries, keys, values, table, starts, lengths))
    assert keys.shape == values.shape and keys.shape[1] % 256 == 0 and keys.shape[3] == queries.shape[2]
    assert len(table) == len(lengths) == len(starts) - 1 and (causal or right == 0)
    # A query sees the keys from `left` before its own.
    return attend_over_pages(queries, keys, values, starts, lengths, table, scale, left + 1, cap)


def varlen_fwd(q, k, v, out, starts, key_starts, used, pad, table, alibi, most_q, most_k, dropout, scale, *rest):
    _, causal, left, right, cap, *_ = rest
    assert (out, used, pad, alibi, dropout) == (None, None, None, None, 0)
    assert type(most_q) is type(most_k) is int and most_q >= starts.diff().max() and most_k >= key_starts.diff().max()
    result = paged(q, k, v, starts, key_starts.diff(), table, scale, causal, left, right, cap)
    return result, torch.empty(0), torch.empty(0), torch.empty(0)


def fwd_kvcache(q, k, v, new_k, new_v, lengths, cos, sin, index, pad, table, alibi, out, scale, *rest):
    causal, left, right, cap, *_ = rest
    assert {new_k, new_v, cos, sin, index, pad, alibi, out} == {None}
    starts = torch.arange(len(q) + 1, dtype=torch.int32) * q.shape[1]
    return paged(q.flatten(0, 1), k, v, starts, lengths, table, scale, causal, left, right, cap).view(q.shape), None


@pytest.fixture(scope="module")
def kernel():
    sys.modules["flash_attn_2_cuda"] = SimpleNamespace(varlen_fwd=varlen_fwd, fwd_kvcache=fwd_kvcache)
    from flash_attn import flash_attn_interface

    from kvferry.kernels.cuda.attention.flash2 import Flash2Attention

    operator = flash_attn_interface._flash_attn_varlen_forward  # registered for CUDA tensors only
    operator.register_kernel("cpu", operator._init_fn)
    return Flash2Attention


@pytest.mark.parametrize("check", ["prefill", "prefix_prefill", "decode", "capture"])
def test_the_conformance_suite(kernel, check):
    ALL_CHECKS[check](Trial(simulated(kernel), Case(2, 1, 8, 256, torch.float16)))
