import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers

from gpu_check.handoff import join
from kvferry.engine import LLM, ConfigError, SamplingParams
from kvferry.engine.loading import openvino
from kvferry.engine.loading.identity import model_identity
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.request import Request
from kvferry.engine.settings import EngineSettings
from kvferry.kernels import host
from kvferry.kernels.conformance import CACHE_CHECKS, COMPUTE_CHECKS, FEATURE_CHECKS, Case, Trial
from kvferry.kernels.host import allowed_cores, multiplies_bfloat16
from kvferry.kernels.openvino.backend import OpenVinoBackend
from kvferry.kernels.openvino.library import ov
from kvferry.kernels.portable import Unit, recoded
from kvferry.kernels.registry import candidates
from support.models import SMOLLM, downloaded, expected_logprobs, greedy, judge, largest_error, random_prompt, tiny

slow = pytest.mark.slow
with_bfloat16 = pytest.mark.skipif(not multiplies_bfloat16(), reason="this processor has no bfloat16 instructions")
UNCAPPED = Case(block_size=32, masks=((False, False), (True, False)))
CASES = {
    "float32": UNCAPPED,
    "bfloat16": replace(UNCAPPED, dtype=torch.bfloat16, kv_dtype=torch.float16, block_size=64, head_dim=24),
    "u8": replace(UNCAPPED, dtype=torch.float16, kv_dtype=torch.uint8, heads=4, kv_heads=4),
    "all-bfloat16": replace(UNCAPPED, dtype=torch.bfloat16),
}


def load(model, **settings):
    usual = {"device": "openvino", "skip_tokenizer_init": True, "num_kv_blocks": 10, "max_model_len": 128, "threads": 1}
    return LLM(model, **usual | settings)


def run_requests(llm):
    """Cold, cached, swapped and forked."""
    outputs = [llm.generate(random_prompt(70), greedy(12))[0] for _ in range(2)]
    outputs += llm.generate([random_prompt(9 + seed, seed) for seed in range(8)], greedy(60))
    outputs += llm.generate(random_prompt(20), SamplingParams(n=2, seed=0, top_p=0.9, max_tokens=8, logprobs=2))
    assert outputs[1].num_cached_tokens == 64
    assert min(llm.counters.swapped_in_blocks, llm.counters.copied_blocks) > 0
    return outputs


@slow
@pytest.mark.parametrize("case", ["float32", "bfloat16", "u8", pytest.param("all-bfloat16", marks=with_bfloat16)])
def test_conformance(case):
    for check in (CACHE_CHECKS | COMPUTE_CHECKS).values():
        check(Trial(OpenVinoBackend(1), CASES[case]))


@slow
@pytest.mark.parametrize("feature", next(each.features for each in candidates() if each.name == "openvino"))
def test_each_feature_that_it_lists(feature):
    FEATURE_CHECKS[feature](Trial(OpenVinoBackend(1), CASES["bfloat16"]))


@pytest.mark.parametrize(
    "name",
    [
        "qwen2",
        *(
            pytest.param(name, marks=slow)
            for name in ("llama-biased", "gemma3", "opt-350m", "phi3", "granitemoe", "gpt-oss")
        ),
    ],
)
def test_matches_transformers(name):
    with load(tiny(name), num_kv_blocks=20 if name in ("gemma3", "gpt-oss") else 10) as llm:
        assert max(largest_error(judge(tiny(name)), output) for output in run_requests(llm)) < 1e-3


@slow
def test_speculation_matches_transformers():
    params = SamplingParams(max_tokens=70, seed=0, temperature=2, logprobs=2, logit_bias={5: 50.0, 9: 50.0})
    with load(tiny("qwen2"), speculative_tokens=4) as llm:
        assert largest_error(judge(tiny("qwen2")), llm.generate(random_prompt(20), params)[0]) < 1e-3
        assert 0 < llm.counters.accepted_tokens < llm.counters.guessed_tokens


@slow
def test_smollm2_matches_transformers_and_stays_close_in_8_bits():
    model, prompts = judge(downloaded(SMOLLM)), ["The capital of France is", "def fibonacci(n):\n"]
    with load(SMOLLM, dtype="float32", skip_tokenizer_init=False) as llm:
        for output in llm.generate(prompts, greedy(24)):
            prompt, reply = output.prompt_token_ids, output.outputs[0].token_ids
            assert expected_logprobs(model, prompt + reply)[len(prompt) - 1 : -1].argmax(-1).tolist() == reply
            assert largest_error(model, output) < 1e-3
    with load(SMOLLM, quantization="int8", kv_cache_dtype="u8", skip_tokenizer_init=False) as llm:
        outputs = llm.generate(prompts, greedy(24))
    assert 1e-3 < max(largest_error(model, output) for output in outputs) < 1.5


@slow
@with_bfloat16
def test_bfloat16_arithmetic_is_as_close_as_that_of_transformers():
    folder = downloaded(SMOLLM)
    model, narrow = judge(folder), transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with load(SMOLLM, max_model_len=1024, num_kv_blocks=40) as llm:
        assert llm.engine.executor.runner.backend.step.model.get_property("INFERENCE_PRECISION_HINT") == ov.Type.bf16
        (output,) = llm.generate(random_prompt(600), greedy(24))
    tokens, reply = output.prompt_token_ids + output.outputs[0].token_ids, output.outputs[0].logprobs
    exact, theirs = (expected_logprobs(each, tokens)[599:-1] for each in (model, narrow))
    their_error = max(float((exact - theirs)[row, list(entries)].abs().max()) for row, entries in enumerate(reply))
    assert largest_error(model, output) < 1.5 * their_error


def test_bfloat16_is_the_default_only_on_a_processor_that_has_it(monkeypatch):
    def kv_dtype(**settings):
        return ResolvedConfig.of(str(tiny("qwen2")), EngineSettings(device="openvino", **settings)).kv_dtype

    monkeypatch.setattr(host, "processor", lambda: ("new", ("avx2", "avx512_bf16")))
    assert kv_dtype(dtype="bfloat16") == torch.bfloat16
    assert kv_dtype(dtype="float16") == kv_dtype(dtype="bfloat16", quantization="int8") == torch.float16

    monkeypatch.setattr(host, "processor", lambda: ("old", ("avx2",)))
    assert kv_dtype(dtype="bfloat16") == torch.float16
    with pytest.raises(ConfigError, match="no bfloat16 KV cache on this processor; set kv_cache_dtype to float16"):
        load(tiny("qwen2"), kv_cache_dtype="bfloat16")


@slow
def test_a_u8_cache_is_swapped_and_shipped_without_loss():
    """With heads of 24. On AVX2, OpenVINO decodes heads of 12 wrongly in u8, and the self-test refuses them."""
    request = Request("r", random_prompt(90, seed=5)["prompt_token_ids"], greedy(8, seed=0), frozenset(), {0: []})
    with (
        load(tiny("qwen3"), kv_cache_dtype="u8") as cramped,
        load(tiny("qwen3"), kv_cache_dtype="u8", num_kv_blocks=40, block_size=64) as roomy,
    ):
        outputs = run_requests(cramped)
        assert 1e-3 < max(largest_error(judge(tiny("qwen3")), output) for output in outputs) < 0.15

        source, target = cramped.engine, roomy.engine
        travelled = join({"source": source, "target": target})
        source.scheduler.add(request, cache=False)
        (event,) = source.step()
        going_on = replace(request, choices={0: event.token_ids})
        for giver, taker, given, taken in ((source, target, "r", "there"), (target, source, "there", "back")):
            taker.scheduler.add(replace(going_on, id=taken), handoffs=giver.hand_off(given), cache=False)
            while taker.scheduler.waiting:
                taker.exchange()
        assert travelled == travelled[: len(travelled) // 2] * 2
        assert Unit.from_bytes(travelled[0], target.codec.identity).data.dtype == torch.uint8


def test_u8_keeps_each_value_within_half_a_step():
    data = torch.randn(5, 3, 24, generator=torch.Generator().manual_seed(0))
    data[0, 0], data[0, 1] = 0.0, 7.5
    step = (data.amax(-1, keepdim=True) - data.amin(-1, keepdim=True)) / 255
    assert ((recoded(recoded(data, torch.uint8), torch.float32) - data).abs() <= step / 2 + 1e-5).all()


def test_a_checkpoint_is_converted_once_and_again_if_the_cache_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(openvino, "cache_folder", lambda: tmp_path)
    conversions, trace = [], openvino._trace
    monkeypatch.setattr(openvino, "_trace", lambda resolved: conversions.append(1) or trace(resolved))

    def reply(**settings):
        with load(tiny("qwen2"), **settings) as llm:
            return llm.generate(random_prompt(9), greedy(8))[0].outputs[0].cumulative_logprob

    first = reply()
    assert (reply(), len(conversions)) == (first, 1)
    (weights,) = tmp_path.glob("openvino/*/model.bin")
    weights.unlink()
    assert (reply(), len(conversions)) == (first, 2)
    assert reply(quantization="int8") != first and len(conversions) == 3
    (smaller,) = set(tmp_path.glob("openvino/*/model.bin")) - {weights}
    assert smaller.stat().st_size < weights.stat().st_size / 2

    monkeypatch.setattr(openvino, "cache_folder", lambda: weights)  # no folder can be made in a file
    assert reply() == first


def test_the_thread_count_is_the_one_asked_for():
    for threads in {1, min(2, len(allowed_cores()))}:
        with load(tiny("qwen2"), threads=threads) as llm:
            assert llm.engine.executor.runner.backend.step.model.get_property("INFERENCE_NUM_THREADS") == threads


def test_8_bit_weights_or_kv_change_the_identity_and_the_device_does_not():
    def identity(**settings):
        return model_identity(
            ResolvedConfig.of(str(tiny("qwen2")), EngineSettings(**{"device": "openvino"} | settings))
        )

    assert identity() == identity(device="cpu") == identity(device="neuron") == identity(kv_cache_dtype="float16")
    assert len({identity(), identity(quantization="int8"), identity(kv_cache_dtype="u8")}) == 3
    assert identity(kv_cache_dtype="u8") == identity(kv_cache_dtype="u8", device="cpu")
    assert identity(quantization="int8") != identity(quantization="int8", device="cpu")  # they round differently


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen2", {"block_size": 16}, "multiple of 32, not 16"),
        ("qwen2", {"tensor_parallel_size": 2}, "Set tensor_parallel_size to 1"),
        ("qwen2", {"enforce_eager": True}, "Leave enforce_eager off"),
        ("qwen2", {"attention_backend": "cpu"}, "can't run on device 'openvino'"),
        ("qwen2", {"quantization": "int4"}, "only to int8"),
        ("gemma2", {}, "no soft cap"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(name, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(tiny(name), **settings)


@slow
def test_the_telemetry_package_is_installed_and_never_loaded():
    code = (
        "import sys, importlib.util, kvferry.kernels.openvino.backend;"
        "print(bool(importlib.util.find_spec('openvino_telemetry')), 'openvino_telemetry' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]
