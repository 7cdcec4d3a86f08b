"""`kv_cache_dtype: fp8`, on the reference and on the CUDA back end with the stand-ins of `support.gpu`."""

from dataclasses import replace

import pytest
import torch

from gpu_check.handoff import join
from kvferry.engine import LLM, ConfigError
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.request import Request
from kvferry.engine.settings import EngineSettings
from kvferry.kernels import registry, selection
from kvferry.kernels.conformance import CACHE_CHECKS, Case, Trial, check_capture
from kvferry.kernels.operands import FP8
from kvferry.kernels.portable import Unit, recoded, to_fp8
from kvferry.kernels.reference.backend import ReferenceAttention, ReferenceBackend
from support import plugins
from support.gpu import simulated
from support.models import greedy, judge, largest_error, random_prompt, tiny

CASE = Case(3, 3, 10, 32, torch.bfloat16, FP8, masks=((True, True),))
SMALL = {"skip_tokenizer_init": True, "max_model_len": 96, "max_num_seqs": 4, "max_num_batched_tokens": 24}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(registry, "_plugins", lambda _: [replace(plugins.SIMULATED, fp8_kv=True)])
    monkeypatch.setattr(selection, "failure_of", lambda test, retry=False: None)  # its checks run below
    return lambda name, **settings: LLM(tiny(name), **SMALL | {"num_kv_blocks": 32} | settings)


@pytest.mark.parametrize("size", [1e-12, 1.0, 449.0, 1e30])
def test_no_size_overflows_or_vanishes_and_widening_loses_nothing(size):
    heads = torch.randn(50, 16, generator=torch.Generator().manual_seed(0)) * size
    widened = recoded(recoded(heads, FP8), torch.float32)
    assert ((widened - heads).abs() <= heads.abs() / 16 + heads.abs().amax(1, keepdim=True) / 2**17).all()
    assert torch.equal(widened.bfloat16().float(), widened)
    assert torch.equal(recoded(recoded(widened, FP8), torch.float32), widened)


def test_a_scale_is_the_least_power_of_two_and_a_head_that_is_not_finite_stays_so():
    _, scales = to_fp8(torch.tensor([[448.0, 1], [-448.1, 1], [224, 1], [1, torch.inf], [1, torch.nan]]))
    assert scales[:3, 0].tolist() == [1, 2, 0.5] and scales[3:].isnan().all()


@pytest.mark.parametrize("check", CACHE_CHECKS)
def test_every_cache_operation_conforms(check):
    for backend in (ReferenceBackend(), simulated(), simulated(lambda _: ReferenceAttention(), options=())):
        CACHE_CHECKS[check](Trial(backend, CASE))


def test_graphs_write_and_read_it():
    check_capture(trial := Trial(simulated(), CASE))
    assert trial.backend.streams.replays == 3


def test_the_engine_swaps_and_reuses_it(load):
    prompts = [random_prompt(length, seed) for seed, length in ((0, 40), (1, 12), (2, 30), (0, 40))]
    with load("gemma2", kv_cache_dtype="fp8", attention_backend="simulated", num_kv_blocks=12) as llm:
        outputs = llm.generate(prompts, greedy(20), use_tqdm=False)
        shape = llm.engine.executor.runner.store.shape
        assert llm.counters.swapped_in_blocks and shape.head_bytes == shape.head_dim + 4
    assert 1e-3 < max(largest_error(judge(tiny("gemma2")), output) for output in outputs) < 0.2


@pytest.mark.parametrize(
    "other", [{"kv_cache_dtype": "fp8", "block_size": 32}, {"kv_cache_dtype": "bfloat16"}], ids=str
)
def test_a_stream_moves_to_another_cache_and_back_with_nothing_recomputed_or_rounded_again(load, other):
    request = Request("r", random_prompt(40)["prompt_token_ids"], greedy(4, seed=0), frozenset(), {0: []})
    with (
        load("llama", kv_cache_dtype="fp8", attention_backend="simulated") as source,
        load("llama", attention_backend="reference", **other) as target,
    ):
        travelled, tokens, handoffs = join({"source": source.engine, "target": target.engine}), [], {}
        for number, engine in enumerate((source.engine, target.engine, source.engine)):
            moved = replace(request, id=str(number), choices={0: list(tokens)})
            engine.scheduler.add(moved, handoffs=handoffs, cache=False)
            while len(tokens) <= number:
                tokens += [event.token_ids[0] for event in engine.step() or ()]
            tokens += [event.token_ids[0] for event in engine.catch_up(moved.id)]
            handoffs = engine.hand_off(moved.id)
        assert (source.counters.prefill_tokens, target.counters.prefill_tokens) == (40, 0)
        there, back = (Unit.from_bytes(travelled[place], source.engine.codec.identity) for place in (0, 3))
    assert there.data.dtype == FP8
    assert torch.equal(there.converted(torch.float32).data, back.converted(FP8).converted(torch.float32).data)


@pytest.mark.parametrize("spelling", ["fp8", "fp8_e4m3", "fp8_e5m2", "fp8_per_token_head"])
def test_vllms_spellings(spelling):
    settings = EngineSettings(device="cuda", kv_cache_dtype=spelling)
    assert ResolvedConfig.of(str(tiny("llama")), settings).kv_dtype == FP8


@pytest.mark.parametrize(("device", "remedy"), [("cpu", "Set it to u8"), ("openvino", "u8"), ("neuron", "Remove it")])
def test_a_device_that_lacks_it_gives_the_remedy(device, remedy):
    with pytest.raises(ConfigError, match=f"'fp8' doesn't run on device '{device}'.*{remedy}, or set device to cuda"):
        ResolvedConfig.of(str(tiny("llama")), EngineSettings(device=device, kv_cache_dtype="fp8"))
