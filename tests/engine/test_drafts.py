"""A draft model or a multi-token-prediction layer drafts what it should, while that pays, and changes no reply."""

import copy
import json
import math
import random
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kvferry.deployments.cli import main
from kvferry.engine import ConfigError, SamplingParams, StructuredOutputsParams, core
from kvferry.engine.execution import runner as runners
from kvferry.engine.execution.runner import Runner
from kvferry.engine.execution.sizing import kv_memory, size_cache
from kvferry.engine.loading.identity import model_identity
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.weights import WeightMap
from kvferry.engine.settings import EngineSettings
from kvferry.engine.speculation import passes
from kvferry.engine.speculation.payoff import Payoff
from kvferry.kernels import registry, selection
from support import plugins
from support.adapters import adapted
from support.drafts import perturbed, with_mtp
from support.models import HYBRIDS, edit_json, greedy, quick_llm, random_model, random_prompt, tiny, tiny_chat_model
from support.thread_ranks import ThreadRank

PUBLISHED = Path(__file__).parents[3] / "shared" / "published" / "configs"
FAST = {"attention_backend": "cpu", "max_model_len": 128}
PROMPTS = [random_prompt(length, length) for length in (5, 30, 47, 16)]
MTP = {"method": "mtp", "num_speculative_tokens": 3}
# Few likely tokens, so that a layer with random weights is sometimes right.
BIASED = SamplingParams(max_tokens=40, seed=0, temperature=4, logprobs=2, n=2, logit_bias={5: 50.0, 9: 50.0})


@pytest.fixture(autouse=True)
def without_self_tests(monkeypatch):
    """Each pair of models would have its own."""
    monkeypatch.setattr(selection, "failure_of", lambda test, retry=False: None)


@pytest.fixture
def always(monkeypatch):
    """A tiny draft takes as long as its target, and would never pay."""
    monkeypatch.setattr(Payoff, "gain", lambda *_: 1.0)
    monkeypatch.setattr(Payoff, "repays", lambda *_: True)


@pytest.fixture
def ran(monkeypatch):
    """Each pass of the draft, with its drafts."""
    found, draft = [], Runner.draft

    def watched(runner, work):
        drafts = draft(runner, work)
        found.extend([(work, drafts)] if runner.shard.rank == 0 else [])
        return drafts

    monkeypatch.setattr(Runner, "draft", watched)
    return found


@pytest.fixture
def simulated_gpu(monkeypatch):
    """It counts its memory, so the engine runs its largest steps and passes first."""
    gpu = replace(plugins.SIMULATED, opener=plugins.SIMULATED_CARD.opener, features=("multiply", "partial_rotary"))
    monkeypatch.setattr(registry, "_plugins", lambda _: [gpu])
    return {"attention_backend": "simulated", "max_model_len": 96, "max_num_seqs": 2, "max_num_batched_tokens": 24}


def by(model, count=4, **more):
    return {"model": str(model), "num_speculative_tokens": count, **more}


def replies(llm, params, prompts=PROMPTS, **more):
    return [each.outputs for each in llm.generate(prompts, params, use_tqdm=False, **more)]


def compared(model, config, params, prompts=PROMPTS, **settings):
    """The counters of an engine that has given the same bits as one without drafts, cold and then cached."""
    with quick_llm(model, **FAST | settings) as plain:
        expected = replies(plain, params, prompts)
    with quick_llm(model, speculative_config=config, **FAST | settings) as llm:
        assert replies(llm, params, prompts) == replies(llm, params, prompts) == expected
        return llm.counters


def few_blocks(count, **more):
    return {"num_kv_blocks": count, "kv_cache_size": None, **more}


@pytest.mark.parametrize(
    ("name", "settings", "counter"),
    [
        ("llama", {}, "copied_blocks"),
        ("llama", few_blocks(9), "swapped_in_blocks"),
        ("llama", few_blocks(9, swap_space=0, max_num_batched_tokens=12), "recomputed_tokens"),
        pytest.param("gemma4", {}, "copied_blocks", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_model_that_drafts_for_itself_is_never_wrong_whatever_happens_to_its_blocks(always, name, settings, counter):
    """So the draft's KV is right, and it has the target's noise, bias and penalties."""
    params = SamplingParams(max_tokens=30, seed=0, top_k=20, n=2, logprobs=1, frequency_penalty=0.5, logit_bias={7: 2})
    counters = compared(tiny(name), by(tiny(name)), params, **settings)
    assert counters.accepted_tokens == counters.guessed_tokens > 100
    assert getattr(counters, counter) > 0


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_wrong_drafts_leave_no_trace_in_the_reply_or_in_later_drafts(always, ran, name):
    prompt = random_prompt(20)
    with quick_llm(tiny(name), speculative_config=by(perturbed(name)), **FAST) as llm:
        (reply,) = replies(llm, greedy(50), [prompt])[0]
        assert 0 < llm.counters.accepted_tokens < llm.counters.guessed_tokens
    with quick_llm(tiny(name), **FAST) as plain, quick_llm(perturbed(name), **FAST) as draft:
        assert replies(plain, greedy(50), [prompt]) == [[reply]]
        for work, (first,) in (each for each in ran if each[0].is_first):
            tokens = prompt["prompt_token_ids"] + reply.token_ids[: work.plan.samplings[0].generated]
            (alone,) = replies(draft, greedy(1), [{"prompt_token_ids": tokens}])[0]
            assert first == (alone.token_ids[0], pytest.approx(math.exp(alone.cumulative_logprob), rel=1e-3))


def test_a_cached_prefix_has_the_drafts_kv_too(always, ran):
    with quick_llm(tiny("llama"), speculative_config=by(tiny("llama")), **FAST) as llm:
        for _ in range(2):
            replies(llm, greedy(3), [random_prompt(70)])
    assert [work.plan.chunks[0].start for work, _ in ran] == [0, 64]


def test_drafts_follow_a_grammar_and_bad_words(always):
    model, constraint = tiny_chat_model("llama"), StructuredOutputsParams(regex="[a-c]{10,20}; [0-9]{5}")
    params = SamplingParams(max_tokens=40, seed=0, structured_outputs=constraint, bad_words=["ab"])
    counters = compared(model, by(model), params, ["one", "two"], skip_tokenizer_init=False)
    assert counters.accepted_tokens == counters.guessed_tokens > 20


@pytest.mark.slow
@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_two_ranks_draft_what_one_does(always, method):
    model, config = (with_mtp("qwen3.5")[0], MTP) if method == "mtp" else (tiny("llama"), by(perturbed("llama")))
    results, settings = [], FAST | few_blocks(64, num_state_slots=32)  # the same bytes would hold more on two ranks
    for ranks in (1, 2):
        with quick_llm(model, speculative_config=config, tensor_parallel_size=ranks, **settings) as llm:
            tokens = [[each.token_ids for each in reply] for reply in replies(llm, BIASED)]
            results.append((tokens, llm.counters.guessed_tokens, llm.counters.accepted_tokens))
    assert results[0] == results[1] and results[0][2] > 0


@pytest.mark.slow
def test_a_request_with_an_adapter_gets_the_base_models_drafts(always):
    lora, settings = adapted()[0], FAST | {"enable_lora": True}
    with quick_llm(tiny("llama"), **settings) as plain:
        expected = replies(plain, BIASED, lora_request=[lora, None] * 2)
    with quick_llm(tiny("llama"), speculative_config=by(tiny("llama")), **settings) as llm:
        assert replies(llm, BIASED, lora_request=[lora, None] * 2) == expected
        assert 0 < llm.counters.accepted_tokens < llm.counters.guessed_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "draft", "more", "settings"),
    [
        ("qwen3.5", "llama", {"quantization": "int8"}, {}),
        ("gemma2", "gpt2", {}, {"quantization": "int8", "kv_cache_dtype": "u8"}),
        ("mistral", "mixtral", {}, {}),
    ],
    ids=str,
)
def test_a_draft_of_another_family_changes_no_bit(always, target, draft, more, settings):
    counters = compared(tiny(target), by(tiny(draft), **more), BIASED, **settings)
    assert 0 < counters.accepted_tokens < counters.guessed_tokens


@pytest.mark.parametrize("size", [270, 320])
def test_a_draft_may_have_other_padding_and_a_shorter_context(always, ran, tmp_path, size):
    folder = shutil.copytree(tiny_chat_model("llama"), tmp_path / "draft")
    random_model("llama", vocab_size=size, max_position_embeddings=50).save_pretrained(folder)
    params = BIASED.model_copy(update={"repetition_penalty": 1.01})
    assert compared(tiny_chat_model("llama"), by(folder), params).accepted_tokens > 0
    assert max(chunk.start + len(chunk.token_ids) for work, _ in ran for chunk in work.plan.chunks) == 49


def check_mtp(name, ran, recurrent=True, **settings):
    folder, model, layer = with_mtp(name, recurrent)
    prompt = random_prompt(30)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    with quick_llm(folder, speculative_config=MTP, **FAST | {"max_num_batched_tokens": 24} | settings) as llm:
        ran.clear()
        (reply,) = replies(llm, params, [prompt])[0]
    rounds = {}
    for work, drafts in ran:
        if drafts and work.is_first:
            own = rounds[work.plan.samplings[0].generated] = []
        if drafts:
            own += drafts
    assert len(rounds) > 3 and max(map(len, rounds.values())) == 3
    for generated, drafts in rounds.items():
        expected = layer.greedy_drafts(model, prompt["prompt_token_ids"] + reply.token_ids[:generated], len(drafts))
        assert drafts == [(token, pytest.approx(chance, rel=2e-3)) for token, chance in expected]
    return llm


@pytest.mark.parametrize("name", [HYBRIDS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in HYBRIDS[1:])])
def test_the_mtp_layer_matches_one_made_of_transformers_modules(always, ran, name):
    check_mtp(name, ran)


def test_the_mtp_layer_goes_on_from_the_drafts_that_were_right(always, ran):
    folder, model, layer = with_mtp("qwen3.5")
    model, prompt = copy.deepcopy(model), random_prompt(10)
    model.lm_head.register_forward_hook(
        lambda _, given, logits: logits + torch.zeros(301).index_fill(0, torch.tensor([5, 9]), 50.0)
    )
    params = SamplingParams(temperature=0, max_tokens=25, logit_bias={5: 50.0, 9: 50.0})
    with quick_llm(folder, speculative_config=MTP, **FAST) as llm:
        (reply,) = replies(llm, params, [prompt])[0]
        assert 3 < llm.counters.accepted_tokens < llm.counters.guessed_tokens
    for work, drafts in (each for each in ran if each[0].is_first and each[1]):
        tokens = prompt["prompt_token_ids"] + reply.token_ids[: work.plan.samplings[0].generated]
        ((token, chance),) = layer.greedy_drafts(model, tokens, 1)
        assert drafts == [(token, pytest.approx(chance, rel=2e-3))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "counter"),
    [({"quantization": "fp8"}, "copied_blocks"), (few_blocks(9, num_state_slots=16), "swapped_in_blocks")],
    ids=str,
)
def test_mtp_changes_no_bit(always, settings, counter):
    counters = compared(with_mtp("qwen3.5")[0], MTP, BIASED, **settings)
    assert 0 < counters.accepted_tokens < counters.guessed_tokens and getattr(counters, counter) > 0


def test_a_fork_gets_the_layers_kv_of_its_prompt(always, ran):
    """Two greedy choices have the same text, so only that KV could part their drafts."""
    with quick_llm(with_mtp("qwen3.5")[0], speculative_config=MTP, **FAST) as llm:
        replies(llm, SamplingParams(temperature=1e-4, n=2, max_tokens=8, ignore_eos=True), [random_prompt(10)])
    pairs = [drafts for _, drafts in ran if len(drafts) == 2]
    assert len(pairs) > 5 and all(first == second for first, second in pairs)


def test_two_ranks_have_the_whole_mtp_layer_between_them(always, ran, monkeypatch):
    parts, barrier = [None] * 2, threading.Barrier(2, timeout=60)
    monkeypatch.setattr(runners, "open_backend", lambda *given: ThreadRank(given[3].rank, parts, barrier))
    monkeypatch.setattr(EngineSettings, "in_one_process", True)
    check_mtp("qwen3.5-moe", ran, tensor_parallel_size=2)


def test_mtp_replays_graphs_on_the_simulated_gpu(always, ran, simulated_gpu):
    """The simulated device has no delta net that a graph could hold, so this model has only attention."""
    llm = check_mtp("qwen3.5", ran, recurrent=False, **simulated_gpu)
    assert llm.engine.executor.runner.backend.streams.replays > 8


def test_a_draft_model_replays_graphs_on_the_simulated_gpu(always, simulated_gpu):
    params = SamplingParams(max_tokens=20, seed=0, top_p=0.9)
    with quick_llm(tiny("llama"), **FAST) as plain:
        expected = replies(plain, params)
    with quick_llm(tiny("llama"), speculative_config=by(tiny("llama")), **simulated_gpu) as llm:
        assert replies(llm, params) == expected
        assert llm.counters.accepted_tokens == llm.counters.guessed_tokens > 40
        assert llm.engine.executor.runner.backend.streams.replays > 20


class Simulated:
    """A clock that only the ranks' work moves, and a draft that is right as often as the test says."""

    def __init__(self, monkeypatch):
        self.now, self.rate, self.pass_seconds, self.row_seconds, self.passes = 0.0, 0.8, 0.1, 0.03, 0
        run, draft, chooser = Runner.run, Runner.draft, random.Random(0)

        def timed_run(runner, plan):
            self.now += 1 + self.row_seconds * sum(len(chunk.token_ids) for chunk in plan.chunks)
            return run(runner, plan)

        def timed_draft(runner, work):
            self.now += self.pass_seconds * (1 + self.row_seconds * len(work.hidden_rows))
            self.passes += 1
            return [each._replace(token=each.token ^ (chooser.random() > self.rate)) for each in draft(runner, work)]

        monkeypatch.setattr(Runner, "run", timed_run)
        monkeypatch.setattr(Runner, "draft", timed_draft)
        monkeypatch.setattr(core, "perf_counter", lambda: self.now)
        monkeypatch.setattr(passes, "perf_counter", lambda: self.now)

    def speedup(self, llm, sequences=1, tokens=300):
        start, params = self.now, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        replies(llm, params, [random_prompt(1, seed) for seed in range(sequences)])
        return tokens * (1 + self.row_seconds * sequences) / (self.now - start)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"rate": 0.0}, {"pass_seconds": 1.5}], ids=str)
def test_drafting_stops_when_it_does_not_pay_and_returns_when_it_would(monkeypatch, change):
    world = Simulated(monkeypatch)
    with quick_llm(tiny("llama"), speculative_config=by(tiny("llama"), 8), attention_backend="cpu") as llm:
        assert world.speedup(llm) > 1.8
        with monkeypatch.context() as patch:
            for key, value in change.items():
                patch.setattr(world, key, value)
            world.speedup(llm)
            passes_before = world.passes
            assert world.speedup(llm) > 0.93 and 0 < world.passes - passes_before < 15
        world.speedup(llm, tokens=500)
        assert world.speedup(llm) > 1.8


def test_a_crowded_step_gets_no_drafts(monkeypatch):
    world = Simulated(monkeypatch)
    world.rate, world.row_seconds = 0.6, 0.1
    with quick_llm(tiny("llama"), speculative_config=by(tiny("llama"), 8), **FAST | few_blocks(400)) as llm:
        assert world.speedup(llm, sequences=64, tokens=60) > 0.97


def resolved(model, config=None, **settings):
    return ResolvedConfig.of(str(model), EngineSettings.parse({"speculative_config": config, **settings}))


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
def test_a_draft_takes_memory_from_the_cache_and_leaves_the_identity(method):
    config = MTP if method == "mtp" else by(tiny("llama"))
    model, memory = with_mtp("qwen3.5")[0], 1 << 28
    plain, drafting = resolved(model, speculative_tokens=config["num_speculative_tokens"]), resolved(model, config)
    assert model_identity(drafting) == model_identity(plain)
    assert 2 * (kv_memory(plain, memory) - kv_memory(drafting, memory)) > drafting.draft.weight_bytes[0] > 0
    without, having = (size_cache(each, 1 << 24)[0] for each in (plain, drafting))
    per_block = plain.block_bytes + drafting.draft.block_bytes
    assert having.num_blocks * per_block == pytest.approx(without.num_blocks * plain.block_bytes, abs=per_block)
    assert having.num_swap_blocks == without.num_swap_blocks


@pytest.mark.parametrize(("name", "tensors", "millions"), [("27B", 15, 425), ("35B-A3B", 785, 845)])
def test_the_layer_of_a_published_config(name, tensors, millions):
    if not (folder := PUBLISHED / f"Qwen--Qwen3.5-{name}").exists():
        pytest.skip(f"the published configs are not in {PUBLISHED}")
    weights = WeightMap(resolved(folder, MTP, load_format="dummy").draft.spec, Shard())
    names = dict(weights.expected_tensors())
    assert all(each.startswith("mtp.") for each in names)
    assert (len(names), round(weights.parameters / 1e6)) == (tensors, millions)


def test_plan_counts_the_draft(capsys):
    main(["plan", str(with_mtp("qwen3.5")[0]), "--speculative-config", json.dumps(MTP)])
    assert "768B more of KV per token" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({"model": "ngram", "num_speculative_tokens": 2}, "ngram"),
        ({"model": "org/small", "num_speculative_tokens": 2}, "draft_model"),
        ({"method": "qwen3_next_mtp", "num_speculative_tokens": 2}, "mtp"),
        ({"method": "qwen3_5_mtp"}, "mtp"),
    ],
)
def test_vllms_spellings(given, method):
    settings = EngineSettings.parse({"speculative_config": given})
    assert settings.speculative_config.method == method and settings.speculative_tokens > 0
    assert EngineSettings.parse(settings.model_dump()) == settings


def test_what_cannot_draft_is_refused_with_the_cause(tmp_path):
    llama, hybrid = tiny_chat_model("llama"), tiny("qwen3.5")
    random_model("llama", vocab_size=200).save_pretrained(smaller := tmp_path / "smaller")
    renamed = shutil.copytree(llama, tmp_path / "renamed")
    tokenizer = json.loads((renamed / "tokenizer.json").read_text())["model"]
    edit_json(
        renamed / "tokenizer.json",
        model=tokenizer | {"vocab": dict(zip(tokenizer["vocab"], range(259)[::-1], strict=True))},
    )
    for model, config, settings, cause in [
        (llama, by(smaller), {}, "another vocabulary.*200 tokens, not 301"),
        (llama, by(renamed), {}, "another vocabulary.*258 token ids stand for other text"),
        (llama, by(hybrid), {}, "has recurrent layers"),
        (llama, by(tmp_path / "gone"), {}, "speculative_config: The model folder .* doesn't exist"),
        (llama, by(tiny("gpt2")), {"tensor_parallel_size": 4}, "speculative_config: .*only 3 heads"),
        (llama, by(llama), {"attention_backend": "xla-cpu"}, "doesn't run on device 'neuron'"),
        (llama, MTP, {}, "no multi-token-prediction layer that kvferry can run"),
        (hybrid, MTP, {}, "none of its tensors starts with 'mtp.'"),
        (hybrid, MTP, {"hf_overrides": {"mtp_num_hidden_layers": 2}}, "several multi-token-prediction layers"),
        (hybrid, MTP | {"model": "other"}, {}, "model is for the method draft_model, not mtp"),
        (llama, {"method": "draft_model", "num_speculative_tokens": 2}, {}, "needs a model"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            resolved(model, config, **settings).check_checkpoint()
