"""Our Triton kernels in Triton's interpreter. Its bfloat16 products are wrong, so that type is only compiled."""

import pytest
import torch

from kvferry.engine import LLM, SamplingParams
from kvferry.kernels import selection
from kvferry.kernels.conformance import ALL_CHECKS, Case, Trial
from kvferry.kernels.devices import Placement
from kvferry.kernels.operands import Draw
from support import plugins
from support.gpu import open_interpreted
from support.models import greedy, judge, largest_error, random_prompt, tiny

WINDOWED_AND_CAPPED = ((True, True),)


def trial(case):
    backend = open_interpreted(Placement(options=("fused", "graphs"), strict=True))
    backend.streams.multiprocessors = 6  # three parts to a sequence, where there are four
    return Trial(backend, case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("check", ALL_CHECKS)
def test_the_conformance_suite(check, dtype):
    ALL_CHECKS[check](trial(Case(dtype=dtype)))


@pytest.mark.parametrize(
    "case",
    [
        Case(19, 1, 12, 48, masks=WINDOWED_AND_CAPPED),
        Case(1, 1, 256, 16, torch.float32, torch.float16, WINDOWED_AND_CAPPED),
    ],
    ids=["odd sizes", "wide heads in a narrower cache"],
)
@pytest.mark.parametrize("check", ["prefix_prefill", "decode", "rotate_and_cache"])
def test_other_shapes(check, case):
    ALL_CHECKS[check](trial(case))


def test_draws_across_several_tiles_of_the_vocabulary():
    each = trial(Case())
    logits = torch.randn(2, 5000, generator=each.generator)
    logits[0, [4500, 2100]] = 9
    draws = [Draw(0), *(Draw(1, 1.0, 0xD1B54A32D192ED03 * key % 2**64, top_p=0.9) for key in range(1, 30))]
    tokens = each.backend.draw(logits, draws)
    assert tokens == each.reference.draw(logits, draws)
    assert tokens[0] == 2100 and max(tokens) > 4096


def test_a_tiny_gemma_2_generates_through_them(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(plugins.register(tmp_path, "INTERPRETED"))
    monkeypatch.setattr(selection, "failure_of", lambda test, retry=False: None)  # the same checks have run above
    settings = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 32, "num_kv_blocks": 16}
    with LLM(tiny("gemma2"), skip_tokenizer_init=True, **settings) as llm:
        backend = llm.engine.executor.runner.backend
        backend.streams.multiprocessors = 1
        for params in (greedy(6), SamplingParams(max_tokens=4, seed=1, top_p=0.9, logprobs=5)):
            (output,) = llm.generate(random_prompt(40), params, use_tqdm=False)
            assert largest_error(judge(tiny("gemma2")), output) < 1e-3
        assert (backend.name, backend.options) == ("interpreted", {"fused", "graphs"})
        assert backend.streams.replays >= 8 and llm.counters.cached_tokens == 32
