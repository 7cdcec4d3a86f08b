"""What a request tells the scheduler besides its sampling parameters."""

import random
from dataclasses import replace

import pytest

from support.models import greedy, quick_llm, random_prompt, tiny


def request(llm, name, length=20, tokens=4, **fields):
    prompt = random_prompt(length, seed=ord(name))["prompt_token_ids"]
    return replace(llm.limits.make_request(name, prompt, greedy(tokens), random.Random(0), None), **fields)


def finishing_order(llm, requests):
    for each in requests:
        llm.engine.scheduler.add(each)
    order = ""
    while not llm.engine.scheduler.is_idle:
        order += "".join(event.request_id for event in llm.engine.step() or () if event.finish_reason)
    return order


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 1}, {"max_num_batched_tokens": 8}], ids=str)
def test_a_lower_priority_runs_first_and_equals_keep_their_order(scarce):
    with quick_llm(tiny("llama"), **scarce) as llm:
        requests = [request(llm, name, priority=n) for name, n in zip("abcde", (1, 0, -5, 0, 1), strict=True)]
        assert finishing_order(llm, requests) == "cbdae"


def test_the_least_urgent_is_preempted_though_it_came_first():
    with quick_llm(tiny("llama"), kv_cache_size=None, num_kv_blocks=8, max_model_len=120) as llm:
        llm.engine.scheduler.add(request(llm, "a", tokens=90, priority=1))
        llm.engine.step()
        assert finishing_order(llm, [request(llm, "b", tokens=90)]) == "ba"
        assert llm.counters.preemptions > 0


@pytest.mark.parametrize("speculative_tokens", [0, 4])
def test_a_bad_word_is_never_completed_and_its_beginning_is_allowed(speculative_tokens):
    with quick_llm(tiny("llama"), speculative_tokens=speculative_tokens) as llm:

        def reply(*words):
            events = llm.run([request(llm, "a", tokens=30, bad_words=words)])
            return [token for event in events for token in event.token_ids]

        free = reply()
        held = reply(tuple(free[2:5]))
        assert held[:4] == free[:4] and not any(held[at : at + 3] == free[2:5] for at in range(30))
        assert free[0] not in reply((free[0],))
