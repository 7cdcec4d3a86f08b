"""The real xformers down to its one call of torch's CUDA operator. Its own mask classes say what that computes."""

import sys

import pytest
import torch

from kvferry.kernels.conformance import CACHE_CHECKS, Case, Trial
from kvferry.kernels.cuda.attention import xformers
from kvferry.kernels.operands import FP8
from support.gpu import simulated

UNCAPPED = ((False, False), (True, False))


def test_it_loads_beside_a_flash_attn_that_xformers_chokes_on(tmp_path, monkeypatch):
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)  # as flash-attn 4 installs itself
    monkeypatch.syspath_prepend(tmp_path)
    assert "xformers" not in sys.modules
    assert xformers.load_fmha().cutlass.FwOp.OPERATOR is torch.ops.aten._efficient_attention_forward
    assert "flash_attn" not in sys.modules


@pytest.fixture
def gathered(monkeypatch):
    """How many tokens each call was given."""
    operation, sizes = xformers.load_fmha().cutlass.FwOp, []
    apply = operation.apply

    def on_meta(**given):
        return torch.ops.aten._efficient_attention_forward(
            **{name: value.to("meta") if torch.is_tensor(value) else value for name, value in given.items()}
        )

    def checked(inputs, needs_gradient):
        inputs.validate_inputs()
        assert operation.not_supported_reasons(inputs) == ["device=cpu (supported: {'cuda'})"]
        shape = apply(inputs, needs_gradient)[0].shape
        queries, keys, values = (each[0].float() for each in (inputs.query, inputs.key, inputs.value))
        sizes.append(len(keys))
        assert queries.shape[1] == keys.shape[1], "the kernel has no grouped heads"
        mask = inputs.attn_bias.materialize((len(queries), len(keys)))
        weights = (torch.einsum("qhd,thd->hqt", queries, keys) * inputs.scale + mask).softmax(-1)
        return torch.einsum("hqt,thd->qhd", weights, values).to(inputs.query.dtype).reshape(shape), None

    monkeypatch.setattr(operation, "OPERATOR", on_meta)
    monkeypatch.setattr(operation, "apply", checked)
    return sizes


@pytest.mark.parametrize(
    "case",
    [Case(dtype=torch.float16, masks=UNCAPPED), Case(3, 3, 80, 32, torch.float32, FP8, UNCAPPED)],
    ids=["grouped", "ungrouped, in FP8"],
)
@pytest.mark.parametrize("check", ["prefill", "prefix_prefill", "decode"])
def test_the_conformance_suite(gathered, check, case):
    CACHE_CHECKS[check](Trial(simulated(xformers.XformersAttention, ()), case))
    assert gathered


def test_long_batches_are_gathered_in_parts(gathered, monkeypatch):
    monkeypatch.setattr(xformers, "TOKENS_AT_ONCE", 90)
    CACHE_CHECKS["prefill"](Trial(simulated(xformers.XformersAttention, ()), Case(masks=UNCAPPED[:1])))
    assert gathered == [1, 16, 82]
