"""The real FlashInfer wrapper, with all its planning and checks, down to the module that it would compile."""

import contextlib
import inspect
from types import SimpleNamespace

import pytest
import torch
from flashinfer import prefill
from flashinfer.jit import JitSpec

from kvferry.kernels.conformance import ALL_CHECKS, Case, Trial
from kvferry.kernels.cuda.attention import flashinfer
from support.gpu import as_one_kernel, attend_over_pages, simulated

CAUSAL, TOKENS_BEFORE_HEADS = prefill.MaskMode.CAUSAL.value, prefill.TensorLayout.NHD.value


def run(given):
    assert (given.mask_mode, given.layout) == (CAUSAL, TOKENS_BEFORE_HEADS)
    edges, starts, last = given.paged_kv_indptr, given.qo_indptr, given.paged_kv_last_page_len
    assert edges.dtype == starts.dtype == last.dtype == given.paged_kv_indices.dtype == torch.int32
    keys, values = given.paged_k_cache, given.paged_v_cache
    assert ((last >= 1) & (last <= keys.shape[1])).all()
    owned = given.paged_kv_indices[: edges[-1]].split(edges.diff().tolist())
    tables = starts, (edges.diff() - 1) * keys.shape[1] + last, torch.nn.utils.rnn.pad_sequence(owned, batch_first=True)
    # A query sees the keys from `window_left` before its own.
    limits = given.sm_scale, given.window_left + 1, given.logits_soft_cap
    given.o.copy_(attend_over_pages(given.q, keys, values, *tables, *limits))


@pytest.fixture
def plans(monkeypatch):
    """Each plan that was made."""
    made, empty = [], torch.empty
    # The real module's Python, around nothing, gives the names of the run's fifty arguments.
    nothing = SimpleNamespace(plan=None, ragged_run=None, paged_run=None, workspace_size=None)
    monkeypatch.setattr(JitSpec, "build_and_load", lambda _: nothing)
    real = prefill.get_batch_prefill_module

    def module(*variant):
        signature = inspect.signature(real(*variant).paged_run)
        return SimpleNamespace(
            plan=lambda *given: made.append(given) or [0],
            paged_run=as_one_kernel(lambda *given: run(SimpleNamespace(**signature.bind(*given).arguments))),
        )

    monkeypatch.setattr(prefill, "get_batch_prefill_module", module)
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **rest: empty(*size, **rest))
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: torch.cpu.Event())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: torch.cpu.Stream())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(flashinfer, "LEAST_WORKSPACE", 1 << 20)
    return made


@pytest.mark.parametrize("check", ["prefill", "prefix_prefill", "decode", "capture"])
def test_the_conformance_suite(plans, check):
    ALL_CHECKS[check](Trial(simulated(flashinfer.FlashInferAttention), Case(4, 2, 64, dtype=torch.float16)))
    assert plans


def test_layers_of_one_kind_share_a_plan(plans):
    case = Case(4, 2, 64, dtype=torch.float16, masks=((True, True),))
    ALL_CHECKS["compile"](Trial(simulated(flashinfer.FlashInferAttention), case))
    assert len(plans) == 2  # for two batches, each run twice through two layers
