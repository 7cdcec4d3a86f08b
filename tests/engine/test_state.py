"""Recurrent state, and layers with unlike heads, in real engines. On the CPU fast path, no move changes a bit."""

import itertools
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from gpu_check.handoff import join
from kvferry.engine import SamplingParams
from kvferry.engine.cache.keys import STATE
from kvferry.engine.errors import ConfigError
from kvferry.engine.execution.sizing import size_cache
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.request import Request
from kvferry.engine.sampling.ngram import NgramProposer
from kvferry.engine.settings import EngineSettings
from kvferry.engine.sizes import parse_size
from kvferry.kernels.portable import BadUnit, StateUnit, Unit, read_unit
from support.models import expected_logprobs, greedy, judge, quick_llm, random_prompt, tiny

FAST = {"attention_backend": "cpu", "kv_cache_size": "8MiB"}
PROMPTS = [random_prompt(length, length) for length in (5, 32, 70, 81)]
PARAMS = SamplingParams(n=3, seed=1, max_tokens=30, ignore_eos=True, logprobs=2)


def replies(llm):
    outputs = llm.generate(PROMPTS, PARAMS, use_tqdm=False)
    assert not llm.cache_manager.replicas["local"].tables.slots.device.references
    return [[(reply.token_ids, reply.logprobs) for reply in output.outputs] for output in outputs]


@pytest.fixture(scope="module")
def plain():
    with quick_llm(tiny("qwen3.5"), enable_prefix_caching=False, **FAST) as llm:
        return replies(llm)


@pytest.mark.parametrize(
    ("settings", "counter"),
    [
        ({"max_num_batched_tokens": 7}, "cached_tokens"),
        ({"kv_cache_size": None, "num_kv_blocks": 14, "max_model_len": 112}, "swapped_states"),
        ({"kv_cache_size": None, "num_kv_blocks": 14, "max_model_len": 112, "swap_space": 0}, "recomputed_tokens"),
        ({"num_state_slots": 2}, "copied_states"),
    ],
    ids=["chunked", "swapped", "recomputed", "short of slots"],
)
def test_forked_replies_are_the_same_bits_cold_and_cached(plain, settings, counter):
    with quick_llm(tiny("qwen3.5"), **FAST | settings) as llm:
        assert replies(llm) == replies(llm) == plain
        assert getattr(llm.counters, counter) > 0


def test_drafts_right_and_wrong_change_no_bit(plain, monkeypatch):
    texts = [prompt["prompt_token_ids"] + each[0][0] for prompt, each in zip(PROMPTS, plain, strict=True)]

    def propose(_, tokens, most, sharing):
        """What the first choice goes on with, but for every fifth token."""
        text = next(each for each in texts if each[:5] == tokens[:5])
        return [text[at] * (at % 5 > 0) for at in range(len(tokens), len(tokens) + most)]

    monkeypatch.setattr(NgramProposer, "propose", propose)
    with quick_llm(tiny("qwen3.5"), speculative_tokens=4, **FAST) as llm:
        assert replies(llm) == plain
        assert llm.counters.guessed_tokens > llm.counters.accepted_tokens > 50


def test_a_conversation_goes_on_from_the_snapshot_of_each_reply():
    history = []
    with quick_llm(tiny("qwen3.5"), **FAST) as llm:
        for turn in range(10):
            prompt = history + random_prompt(5 + turn, turn)["prompt_token_ids"]
            (output,) = llm.generate({"prompt_token_ids": prompt}, greedy(14), use_tqdm=False)
            assert output.num_cached_tokens >= len(history) - 32
            history = prompt + output.outputs[0].token_ids
    expected = expected_logprobs(judge(tiny("qwen3.5")), history)[len(prompt) - 1 : -1].max(-1)
    assert output.outputs[0].token_ids == expected.indices.tolist()
    assert output.outputs[0].cumulative_logprob == pytest.approx(float(expected.values.sum()), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-moe"])
def test_a_request_is_handed_between_back_ends_block_sizes_and_ranks_at_any_length(name):
    request = Request("r", random_prompt(61)["prompt_token_ids"], greedy(9, seed=0), frozenset(), {0: []})
    kinds = [{"attention_backend": "cpu", "block_size": 32}, {"tensor_parallel_size": 2}]
    with ExitStack() as stack:
        llms = [stack.enter_context(quick_llm(tiny(name), kv_cache_size="4MiB", **kind)) for kind in kinds]
        travelled = join({str(number): llm.engine for number, llm in enumerate(llms)})
        events, handoffs = [], {}
        for number, engine in zip(range(9), itertools.cycle(llm.engine for llm in llms)):
            reply = [event.token_ids[0] for event in events]
            engine.scheduler.add(replace(request, id=str(number), choices={0: reply}), handoffs=handoffs)
            while len(events) == number:
                events += engine.step() or []
            handoffs = engine.hand_off(str(number))
    assert sum(llm.counters.prefill_tokens for llm in llms) == 61
    assert sum(read_unit(raw, bytes(32)).group == STATE for raw in travelled) == (8 if name == "qwen3.5" else 0)
    reply = [event.token_ids[0] for event in events]
    expected = expected_logprobs(judge(tiny(name)), request.prompt + reply)[60:-1].max(-1)
    assert reply == expected.indices.tolist()
    assert [event.logprobs[0].logprob for event in events] == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_a_state_unit_has_its_documented_layout_and_a_damaged_or_foreign_one_is_refused():
    model, key, data = b"m" * 32, b"k" * 32, torch.arange(24.0).view(2, 3, 4)
    raw = StateUnit(model, key, STATE, data).to_bytes()
    header = b"KVFS\1\0\0\0" + model + key + b"\xff\xff\2\0\3\0\0\0\4\0\0\0"
    assert raw[:-16] == header + data.numpy().tobytes()
    assert torch.equal(read_unit(raw, model).data, data)
    for wrong, reason in [(raw[:-1], "checksum"), (raw[:4] + b"\2" + raw[5:], "version 2"), (raw[:20], "not a")]:
        with pytest.raises(BadUnit, match=reason):
            read_unit(wrong, model)
    with pytest.raises(BadUnit, match="another model"):
        read_unit(raw, bytes(32))
    with pytest.raises(BadUnit, match="not a"):
        Unit.from_bytes(raw, model)


def sized(**settings):
    resolved = ResolvedConfig.of(str(tiny("qwen3.5")), EngineSettings.parse({"device": "cpu"} | settings))
    layout, context = size_cache(resolved, 1 << 30, quiet=True)
    return layout, context, layout.num_blocks * resolved.block_bytes, layout.num_slots * resolved.slot_bytes


def test_slots_and_blocks_share_the_cache_and_a_context_that_is_set_comes_first():
    _, _, blocks, slots = sized(kv_cache_size="1MiB")
    assert 0.4 * 2**20 < slots <= 2**19 <= blocks <= 2**20 - slots
    assert sized(max_num_seqs=3)[0].num_slots == 70 and sized(num_state_slots=5)[0].num_slots == 5
    for settings in ({"max_model_len": 200}, {"max_model_len": 200, "num_state_slots": 9}):
        with pytest.raises(ConfigError, match="Raise kv_cache_size to") as refusal:
            sized(kv_cache_size="1KiB", **settings)
        advised = str(refusal.value).partition("kv_cache_size to ")[2].split()[0]
        _, context, blocks, slots = sized(kv_cache_size=advised, **settings)
        assert context == 200 and blocks + slots <= parse_size(advised)
