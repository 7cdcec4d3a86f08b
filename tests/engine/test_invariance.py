"""A request's tokens and logprobs are the same bits however it is scheduled."""

import functools

import pytest

from kvferry.engine import LLM, SamplingParams
from support.models import SMOLLM, random_prompt, tiny

MODELS = ["smollm2", "gemma2"]
PROMPTS = [random_prompt(length, seed) for seed, length in enumerate([45, 3, 32, 17, 50, 20])]
PARAMS = [
    SamplingParams(
        max_tokens=36, seed=seed, temperature=seed % 2, top_p=0.9, logprobs=3, ignore_eos=True, presence_penalty=0.5
    )
    for seed in range(len(PROMPTS))
]


def load(name, **settings):
    model = {"model": SMOLLM} if name == "smollm2" else {"model": tiny(name), "dtype": "bfloat16"}
    return LLM(**model, skip_tokenizer_init=True, **{"num_kv_blocks": 200, "max_model_len": 96} | settings)


def results(outputs):
    return [(reply.token_ids, reply.logprobs) for output in outputs for reply in output.outputs]


@functools.cache
def alone(name):
    with load(name, enable_prefix_caching=False, max_num_seqs=1) as llm:
        replies = results(llm.generate(PROMPTS, PARAMS))
        assert llm.counters.steps == 36 * len(PROMPTS)
        return replies


@pytest.mark.parametrize("name", MODELS)
def test_in_a_batch_and_then_from_the_prefix_cache(name):
    with load(name) as llm:
        assert results(llm.generate(PROMPTS, PARAMS)) == alone(name)
        assert (llm.counters.steps, llm.counters.cached_tokens) == (36, 0)
        assert results(llm.generate(PROMPTS, PARAMS)) == alone(name)
        assert llm.counters.cached_tokens == 32 + 0 + 16 + 16 + 48 + 16


@pytest.mark.parametrize("name", MODELS)
def test_chunked_in_other_blocks_on_one_thread(name):
    with load(name, max_num_batched_tokens=7, block_size=32, threads=1, enforce_eager=True) as llm:
        assert results(llm.generate(PROMPTS, PARAMS)) == alone(name)
        assert llm.counters.steps >= (llm.counters.prefill_tokens + 35 * len(PROMPTS)) / 7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss"])
def test_experts_delta_nets_and_sinks_in_a_batch_and_chunked_on_other_threads(name):
    for settings in ({"threads": 3}, {"max_num_batched_tokens": 7, "threads": 1, "enforce_eager": True}):
        with load(name, **settings) as llm:
            assert results(llm.generate(PROMPTS, PARAMS)) == alone(name)


@pytest.mark.parametrize("name", MODELS)
def test_swapped(name):
    with load(name, num_kv_blocks=14, enable_prefix_caching=False) as llm:
        assert results(llm.generate(PROMPTS, PARAMS)) == alone(name)
        assert llm.counters.swapped_in_blocks == llm.counters.swapped_out_blocks > 0
        assert llm.counters.recomputed_tokens == 0


@pytest.mark.parametrize("name", MODELS)
def test_recomputed_when_swap_is_full(name):
    with load(name, num_kv_blocks=14, swap_space=0) as llm:
        assert results(llm.generate(PROMPTS, PARAMS)) == alone(name)
        assert llm.counters.recomputed_tokens > 0 == llm.counters.swapped_out_blocks


@pytest.mark.parametrize("blocks", [200, 13])
def test_choices_share_their_prompt_and_copy_on_write(blocks):
    params = PARAMS[1].model_copy(update={"n": 4})
    with load("gemma2") as llm:
        single = results(llm.generate(PROMPTS[0], PARAMS[1]))
        roomy = results(llm.generate(PROMPTS[0], params))
    with load("gemma2", num_kv_blocks=blocks) as llm:
        several = results(llm.generate(PROMPTS[0], params))
        assert llm.counters.prefill_tokens == 45 and llm.counters.copied_blocks > 0
    assert several == roomy and several[:1] == single
    assert len({tuple(tokens) for tokens, _ in several}) == 4


def test_scoring_computes_every_position_though_the_prompt_is_cached_or_chunked():
    params = SamplingParams(max_tokens=1, prompt_logprobs=2)
    with load("gemma2") as llm, load("gemma2", max_num_batched_tokens=5) as chunked:
        first, second, third = (each.generate(PROMPTS[4], params)[0].prompt_logprobs for each in (llm, llm, chunked))
    assert len(first) == 50 and first == second == third
