"""Speculation saves steps, and changes no bit of any reply."""

import random

import pytest

from kvferry.engine import LLM, SamplingParams, StructuredOutputsParams
from kvferry.engine.sampling.ngram import NgramProposer
from support.models import SMOLLM, greedy, random_prompt, tiny

SENTENCE = "The quick brown fox jumps over the lazy dog, while 7 small birds watch from a tall green tree.\n"
COPYING = SENTENCE * 3 + "The quick"
CASES = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.7, "top_p": 0.9, "top_k": 40},
    "choices": {"temperature": 0.7, "n": 3},
    "penalties": {"temperature": 0.3, "frequency_penalty": 0.4, "presence_penalty": 0.3, "repetition_penalty": 1.05},
    "stop string": {"temperature": 0, "stop": ["small bi"]},
    "stop token": {"temperature": 0, "stop_token_ids": [28], "min_tokens": 3},  # a comma
    "min_tokens": {"temperature": 0, "stop_token_ids": [28], "min_tokens": 20},
    "grammar": {"temperature": 0, "structured_outputs": StructuredOutputsParams(regex="[a-z ,]{20,70}")},
}


@pytest.fixture(scope="module")
def pair():
    with (
        LLM(SMOLLM, kv_cache_size="64MiB", max_model_len=512) as plain,
        LLM(SMOLLM, kv_cache_size="64MiB", max_model_len=512, speculative_tokens=8) as speculating,
    ):
        yield plain, speculating


@pytest.mark.parametrize("case", CASES)
def test_the_reply_is_the_same_in_fewer_steps(pair, case):
    params = SamplingParams(max_tokens=45, seed=3, logprobs=2, **CASES[case])
    before = [llm.counters.steps for llm in pair]
    plain, speculating = (llm.generate(COPYING, params)[0].outputs for llm in pair)
    assert speculating == plain
    assert pair[1].counters.steps - before[1] < pair[0].counters.steps - before[0]


def test_a_copied_reply_takes_a_fifth_of_the_steps_and_counts_as_no_prefill(pair):
    llm, before = pair[1], pair[1].counters
    (output,) = llm.generate({"prompt": COPYING, "cache_salt": "fresh"}, greedy(60))
    after = llm.counters
    assert len(output.outputs[0].token_ids) == 60 and after.steps - before.steps <= 12
    assert after.accepted_tokens - before.accepted_tokens == 60 - (after.steps - before.steps)
    assert after.prefill_tokens - before.prefill_tokens == len(output.prompt_token_ids)


@pytest.mark.parametrize("settings", [{}, {"num_kv_blocks": 20}, {"max_num_batched_tokens": 9}], ids=str)
def test_windows_swap_and_a_small_budget(settings):
    prompts = [random_prompt(length, length) for length in (5, 30, 47, 16)]
    # Two tokens, so that some drafts are right.
    params = SamplingParams(max_tokens=70, seed=0, temperature=2, logprobs=2, logit_bias={5: 50.0, 9: 50.0})
    given = {"skip_tokenizer_init": True, "max_model_len": 128, "num_kv_blocks": 200}
    with LLM(tiny("gemma2"), **given) as plain, LLM(tiny("gemma2"), speculative_tokens=5, **given | settings) as llm:
        ours, theirs = ([each.outputs for each in engine.generate(prompts, params)] for engine in (llm, plain))
        assert ours == theirs
        assert 0 < llm.counters.accepted_tokens < llm.counters.guessed_tokens


def test_the_longest_match_wins_and_a_short_cycle_goes_on():
    assert NgramProposer().propose([1, 2, 3, 4, 5, 9, 3, 4, 6, 1, 2, 3, 4], 2, 1) == [5, 9]
    assert NgramProposer().propose([7, 8] * 6, 5, 1) == [7, 8, 7, 8, 7]
    assert (
        NgramProposer().propose([1, 2, 3, 4], 5, 1)
        == NgramProposer().propose([1], 5, 1)
        == NgramProposer().propose([1, 1, 1], 0, 1)
        == []
    )


def test_it_backs_off_while_drafts_fail_and_returns_when_they_would_not():
    proposer, chooser = NgramProposer(), random.Random(0)
    tokens = [chooser.randrange(40) for _ in range(1500)]

    def drafted(more):
        counts = []
        for token in more:
            tokens.append(token)
            counts.append(len(proposer.propose(tokens, 8, 1)))
        return counts

    counts = drafted(chooser.randrange(40) for _ in range(400))
    assert sum(counts[:10]) >= 5 and sum(counts[200:]) < 0.15 * 200
    assert drafted(tokens[100:130])[-1] == 8


def test_a_crowded_step_takes_only_likelier_drafts():
    tokens = [*range(20), *range(10)]
    assert [len(NgramProposer().propose(tokens, 8, sharing)) for sharing in (1, 32, 256)] == [8, 2, 0]
