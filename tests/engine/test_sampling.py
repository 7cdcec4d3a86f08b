from collections import Counter

import pytest
import torch
from pydantic import ValidationError

from kvferry.engine import LLM, InvalidRequest, SamplingParams
from support.models import VOCABULARY, expected_logprobs, judge, random_prompt, tiny, tiny_chat_model

PROMPT = random_prompt(12)


@pytest.fixture(scope="module", params=["cpu", "reference"])
def llm(request):
    with LLM(tiny_chat_model("llama"), attention_backend=request.param, num_kv_blocks=600, max_model_len=64) as llm:
        yield llm


def logprobs_after(reply=()):
    return expected_logprobs(judge(tiny("llama")), [*PROMPT["prompt_token_ids"], *reply])[-1]


def generate(llm, **params):
    return llm.generate(PROMPT, SamplingParams(**{"ignore_eos": True} | params), use_tqdm=False)[0].outputs


def first_tokens(llm, **params):
    each = [SamplingParams(n=128, seed=seed, max_tokens=1, **params) for seed in range(24)]
    return Counter(reply.token_ids[0] for output in llm.generate([PROMPT] * 24, each) for reply in output.outputs)


@pytest.mark.parametrize(
    ("params", "keep"),
    [
        ({}, lambda ordered: len(ordered)),
        ({"top_k": 7}, lambda ordered: 7),
        ({"top_p": 0.6}, lambda ordered: int((ordered.cumsum(0) < 0.6).sum()) + 1),
        ({"min_p": 0.2}, lambda ordered: int((ordered >= 0.2 * ordered[0]).sum())),
        ({"top_k": 9, "top_p": 0.7}, lambda ordered: int((ordered[:9].cumsum(0) < 0.7 * ordered[:9].sum()).sum()) + 1),
    ],
    ids=["plain", "top_k", "top_p", "min_p", "top_k then top_p"],
)
def test_tokens_follow_the_tempered_and_cut_distribution(llm, params, keep):
    ordered, ids = (logprobs_after() / 0.5).softmax(-1).sort(descending=True)
    kept = keep(ordered)
    assert kept > 2
    counts = first_tokens(llm, temperature=0.5, **params)
    assert set(counts) <= set(ids[:kept].tolist())
    for token, chance in zip(ids[:kept].tolist(), (ordered[:kept] / ordered[:kept].sum()).tolist(), strict=True):
        mean = chance * counts.total()
        assert abs(counts[token] - mean) < 4.5 * mean**0.5 + 2


@pytest.mark.parametrize(
    "params",
    [{"presence_penalty": -1.5}, {"frequency_penalty": -0.7}, {"repetition_penalty": 0.5}, {"repetition_penalty": 3.0}],
    ids=str,
)
def test_penalties(llm, params):
    model, prompt, reply = judge(tiny("llama")), PROMPT["prompt_token_ids"], []
    for _ in range(30):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + reply])).logits[0, -1]
        factor = params.get("repetition_penalty", 1)
        for token in {*prompt, *reply}:
            logits[token] *= 1 / factor if logits[token] > 0 else factor
        for token, count in Counter(reply).items():
            logits[token] -= params.get("presence_penalty", 0) + params.get("frequency_penalty", 0) * count
        reply.append(int(logits.argmax()))
    assert generate(llm, temperature=0, max_tokens=30, **params)[0].token_ids == reply
    assert generate(llm, temperature=0, max_tokens=30)[0].token_ids != reply


def test_the_head_runs_once_a_step_and_a_rows_settings_touch_no_other_row(llm, monkeypatch):
    kinds = [{"repetition_penalty": 1.7, "top_k": 4}, {"frequency_penalty": 1.5, "logprobs": 2}, {"min_p": 0.3}, {}]
    kinds += [{"logit_bias": {9: 4}, "min_tokens": 6}, {"structured_outputs": {"regex": "[a-f]+"}, "logprobs": 1}]
    params = [SamplingParams(seed=seed, max_tokens=6, **kinds[seed % 6]) for seed in range(90)]
    alone = [llm.generate(PROMPT, each, use_tqdm=False)[0].outputs[0].token_ids for each in params[:12]]
    runner, rows, steps = llm.engine.executor.runner, [], llm.counters.steps
    monkeypatch.setattr(runner, "_head", lambda hidden, head=runner._head: rows.append(len(hidden)) or head(hidden))
    together = llm.generate([PROMPT] * 90, params, use_tqdm=False)
    assert [each.outputs[0].token_ids for each in together[:12]] == alone
    assert len(rows) == llm.counters.steps - steps and max(rows) > 64


def test_a_seed_repeats_and_no_seed_does_not(llm):
    assert generate(llm, seed=5) == generate(llm, seed=5) != generate(llm, seed=6)
    assert generate(llm) != generate(llm)


def test_logprobs_are_the_models_own_whatever_the_bias_and_temperature(llm):
    (reply,) = generate(llm, max_tokens=1, temperature=0.3, logit_bias={77: 100}, logprobs=3)
    expected = logprobs_after()
    assert list(reply.logprobs[0]) == [77, *expected.topk(3).indices.tolist()]
    assert reply.logprobs[0][77].logprob == pytest.approx(float(expected[77]), abs=1e-4)
    assert reply.logprobs[0][77].rank == 1 + int((expected > expected[77]).sum())


@pytest.mark.parametrize(("ending", "reason"), [({"ignore_eos": False}, None), ({"stop_token_ids": [2]}, 2)])
def test_min_tokens_holds_off_an_ending_token(llm, ending, reason):
    for least in (0, 5):
        (reply,) = generate(llm, logit_bias={2: 100}, min_tokens=least, **ending)
        assert (len(reply.token_ids), reply.token_ids[-1]) == (least + 1, 2)
        assert (reply.finish_reason, reply.stop_reason) == ("stop", reason)


def test_ignore_eos_runs_to_max_tokens_or_the_context(llm):
    assert generate(llm, logit_bias={2: 100}, max_tokens=9)[0].token_ids == [2] * 9
    for max_tokens in (None, 1000):
        (reply,) = generate(llm, max_tokens=max_tokens)
        assert (len(reply.token_ids), reply.finish_reason) == (64 - 12, "length")


def test_a_stop_string_ends_one_choice_and_frees_its_blocks(llm):
    a, b = llm.tokenizer.encode("ab", add_special_tokens=False)
    replies = generate(llm, n=8, seed=1, logit_bias={a: 100, b: 100}, temperature=3, stop=["ab"], max_tokens=40)
    assert all(reply.token_ids[-2:] == [a, b] and reply.stop_reason == "ab" for reply in replies)
    assert all(len(reply.text) == len(reply.token_ids) - 2 for reply in replies)
    assert len({reply.text for reply in replies}) > 1
    assert llm.cache_manager.replicas["local"].tables.counts().held == 0


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ({"prompt_token_ids": [VOCABULARY]}, {}, "0 to 300"),
        ({"prompt_token_ids": [5] * 64}, {}, "64 tokens, but this request needs 65"),
        ({"tokens": [5]}, {}, "prompt_token_ids"),
        ("a\ud800", {}, "surrogate"),
        ("a", {"logit_bias": {-1: 1}}, "logit_bias"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_runs(llm, prompt, params, message):
    before = llm.counters
    with pytest.raises(InvalidRequest, match=message):
        llm.generate(["fine", prompt], SamplingParams(**params))
    assert llm.counters == before


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": -0.1},
        {"n": 0},
        {"min_tokens": 20},
        {"stop": [""]},
        {"temp": 1},
    ],
    ids=str,
)
def test_bad_sampling_values_are_refused(params):
    with pytest.raises(ValidationError, match=next(iter(params))):
        SamplingParams(**params)
