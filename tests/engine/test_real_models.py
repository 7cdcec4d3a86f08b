import math
from pathlib import Path

import pytest
import torch

from kvferry.engine import LLM, SamplingParams
from support.models import GPT2, SMOLLM, SMOLLM_360, downloaded, expected_logprobs, greedy, judge, largest_error

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Über den Wolken, 日本語 and 🙂:"]
LONG_TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()


def check_greedy(model, output):
    """One pass over our tokens shows what transformers would have chosen at each."""
    prompt, reply = output.prompt_token_ids, output.outputs[0].token_ids
    assert expected_logprobs(model, prompt + reply)[len(prompt) - 1 : -1].argmax(-1).tolist() == reply
    assert largest_error(model, output) < 1e-3


def scores(llm, tokens):
    (output,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert output.prompt_logprobs[0] is None
    return torch.tensor(
        [entry[token].logprob for entry, token in zip(output.prompt_logprobs[1:], tokens[1:], strict=True)]
    )


@pytest.mark.slow
def test_smollm2_matches_transformers_up_to_1500_tokens_and_keeps_its_perplexity_in_bfloat16():
    model = judge(downloaded(SMOLLM))
    with LLM(SMOLLM, dtype="float32", kv_cache_size="256MiB", max_model_len=2048) as llm:
        for output in llm.generate(PROMPTS, greedy(24)):
            check_greedy(model, output)
        prompt = llm.tokenizer.encode(LONG_TEXT)[:1484]
        reply = llm.generate({"prompt_token_ids": prompt}, greedy(16))[0].outputs[0].token_ids
        tokens = prompt + reply
        assert len(tokens) == 1500
        everything = expected_logprobs(model, tokens)[:-1]
        expected = everything[range(1499), tokens[1:]]
        assert everything[-16:].argmax(-1).tolist() == reply
        assert (scores(llm, tokens) - expected).abs().max() < 1e-3
    with LLM(SMOLLM, kv_cache_size="256MiB") as llm:
        assert math.exp(-scores(llm, tokens).mean()) == pytest.approx(math.exp(-expected.mean()), rel=0.005)


@pytest.mark.parametrize("name", [GPT2, pytest.param(SMOLLM_360, marks=pytest.mark.slow)])
def test_matches_transformers(name):
    with LLM(name, dtype="float32", kv_cache_size="256MiB", max_model_len=512) as llm:
        for output in llm.generate([*PROMPTS, LONG_TEXT[:900]], greedy(12)):
            check_greedy(judge(downloaded(name)), output)


@pytest.mark.slow
def test_nine_heads_and_three_kv_heads_on_two_ranks_match_one_rank():
    replies = []
    for ranks in (1, 2):
        with LLM(SMOLLM, dtype="float32", tensor_parallel_size=ranks, kv_cache_size="64MiB", max_model_len=256) as llm:
            replies.append([output.outputs[0] for output in llm.generate(PROMPTS, greedy(16))])
    for one, two in zip(*replies, strict=True):
        assert one.token_ids == two.token_ids
        assert one.cumulative_logprob == pytest.approx(two.cumulative_logprob, abs=1e-3)


def test_chat():
    with LLM(SMOLLM, max_model_len=128) as llm:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (one,), several = (
            llm.chat(given, SamplingParams(temperature=0, max_tokens=60)) for given in (question, [question] * 2)
        )
    assert "Paris" in one.outputs[0].text and one.outputs[0].finish_reason == "stop"
    assert one.prompt.endswith("<|im_start|>assistant\n")
    assert [output.outputs[0].text for output in several] == [one.outputs[0].text] * 2
