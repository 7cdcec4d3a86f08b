"""Weights in 8 and 4 bits and KV in 8, on the fast path and the reference."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from gpu_check.handoff import join
from kvferry.engine import LLM, ConfigError, EngineSettings, SamplingParams
from kvferry.engine.loading.identity import model_identity
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.request import Request
from kvferry.kernels.portable import Unit
from kvferry.kernels.quantization import quantize
from support.models import SMOLLM, greedy, judge, largest_error, random_model, random_prompt, tiny

PROMPTS = [random_prompt(length, length) for length in (45, 3, 32, 50)]


def load(name="gemma2", **settings):
    return LLM(tiny(name), skip_tokenizer_init=True, **{"num_kv_blocks": 200, "max_model_len": 96} | settings)


def resolved(model=SMOLLM, **settings):
    return ResolvedConfig.of(str(model), EngineSettings(**settings))


@pytest.mark.parametrize(("bits", "most"), [(8, 0.006), (4, 0.078)])
def test_the_rounding_error_is_that_of_the_bits(bits, most):
    weights = torch.randn(50, 1000, generator=torch.Generator().manual_seed(0))
    assert most / 2 < (quantize(weights, bits).weights(1000) - weights).std() < most


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("value", [0.0, -3.0])
def test_a_group_of_equal_weights_is_kept(bits, value):
    weights = torch.full((2, 64), value)
    assert torch.allclose(quantize(weights, bits).weights(64), weights, rtol=0.004)


@pytest.mark.parametrize("bits", [8, 4])
def test_matches_transformers_with_the_same_rounded_weights(bits):
    model = random_model("llama-biased")
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.data = quantize(weight.data, bits if "layers" in name else 8).weights(weight.shape[1])
    errors = {}
    for backend in ("reference", "cpu"):
        with load("llama-biased", quantization=f"int{bits}", attention_backend=backend) as llm:
            outputs = llm.generate(PROMPTS, greedy(8))
            errors[backend] = max(largest_error(model, output) for output in outputs)
    assert errors["reference"] < 1e-3 < largest_error(judge(tiny("llama-biased")), outputs[0])
    assert errors["cpu"] < 0.15  # it may round the activations to 8 bits too


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_the_same_bits_alone_batched_chunked_and_swapped(quantization):
    given = {"quantization": quantization, "kv_cache_dtype": "u8", "enable_prefix_caching": False}
    with load(max_num_seqs=1, **given) as alone, load(num_kv_blocks=13, max_num_batched_tokens=20, **given) as llm:
        ours, theirs = ([each.outputs for each in engine.generate(PROMPTS, greedy(36))] for engine in (llm, alone))
        assert ours == theirs
        assert llm.counters.swapped_in_blocks > 0


@pytest.mark.parametrize("kind", [{"attention_backend": "reference"}, {"block_size": 32}], ids=str)
def test_8_bit_blocks_travel_unchanged_and_decoding_goes_on_from_them(kind):
    request = Request("r", PROMPTS[0]["prompt_token_ids"], greedy(4, seed=0), frozenset(), {0: []})
    with load(kv_cache_dtype="u8") as source, load(kv_cache_dtype="u8", **kind) as target:
        engine, travelled = target.engine, join({"source": source.engine, "target": target.engine})
        source.engine.scheduler.add(request, cache=False)
        (first,) = source.engine.step()
        engine.scheduler.add(replace(request, choices={0: first.token_ids}), handoffs=source.engine.hand_off("r"))
        (second,) = engine.step() or engine.step()
        sent, back = travelled[:], replace(request, id="back", choices={0: first.token_ids + second.token_ids})
        source.engine.scheduler.add(back, handoffs=engine.hand_off("r"))
        source.engine.exchange()
        source.engine.scheduler.abort("back")
        units = [Unit.from_bytes(raw, engine.codec.identity) for raw in travelled]
        assert target.counters.prefill_tokens == 0 and units[0].data.dtype == torch.uint8
        halves = (units[: len(sent)], units[len(sent) :])
        whole = [{each.to_bytes() for each in some if each.tokens == 16} for some in halves]
        assert whole[0] == whole[1] and len(whole[0]) == 2
        expected = source.generate(PROMPTS[0], greedy(2))[0].outputs[0]
    assert first.token_ids + second.token_ids == expected.token_ids
    assert second.logprobs[0].logprob == pytest.approx(expected.logprobs[1][second.token_ids[0]].logprob, abs=0.01)


@pytest.mark.slow
def test_two_ranks_run_quantized():
    with load("llama", quantization="int8", kv_cache_dtype="u8", tensor_parallel_size=2) as llm:
        assert largest_error(judge(tiny("llama")), llm.generate(PROMPTS[0], greedy(8))[0]) < 0.25


@pytest.mark.slow
def test_two_ranks_of_a_quantized_hybrid_with_experts_give_the_same_bits_alone_and_batched():
    with load("qwen3.5-moe", quantization="int4", tensor_parallel_size=2, enable_prefix_caching=False) as llm:
        alone = [llm.generate(prompt, greedy(8))[0].outputs for prompt in PROMPTS]
        assert [each.outputs for each in llm.generate(PROMPTS, greedy(8))] == alone


@pytest.mark.slow
def test_smollm2_keeps_its_perplexity():
    text = (Path(__file__).parents[2] / "LICENSE").read_text()[:6000]

    def perplexity(**settings):
        with LLM(SMOLLM, kv_cache_size="64MiB", max_model_len=2048, **settings) as llm:
            (output,) = llm.generate(text, SamplingParams(max_tokens=0, prompt_logprobs=0))
        pairs = list(zip(output.prompt_logprobs, output.prompt_token_ids, strict=True))[1:]
        return math.exp(-sum(entry[token].logprob for entry, token in pairs) / len(pairs))

    whole = perplexity()
    assert perplexity(quantization="int8") == pytest.approx(whole, rel=0.015)
    assert perplexity(kv_cache_dtype="u8") == pytest.approx(whole, rel=0.015)
    assert whole < perplexity(quantization="int4") < 1.4 * whole


def test_each_rounding_has_its_own_identity_and_size():
    kinds = [resolved(), resolved(quantization="int8"), resolved(quantization="int4")]
    assert len({model_identity(each) for each in [*kinds, resolved(kv_cache_dtype="u8")]}) == 4
    assert [round(each.weight_bytes[0] / 1e6) for each in kinds] == [269, 143, 96]


@pytest.mark.parametrize("device", ["cuda", "neuron"])
@pytest.mark.parametrize("setting", [{"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "u8"}])
def test_a_device_without_them_says_so(device, setting):
    with pytest.raises(ConfigError, match=f"doesn't run on device '{device}'. Remove it"):
        resolved(tiny("llama"), device=device, **setting)
