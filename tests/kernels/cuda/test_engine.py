"""The engine on the CUDA back end, with the stand-ins of `support.gpu` for the GPU."""

import random
from collections import Counter

import pytest
import torch

from kvferry.engine import LLM, ConfigError, SamplingParams
from kvferry.engine.execution.batches import BatchBuilder
from kvferry.engine.execution.sizing import GPU_RESERVE
from kvferry.engine.sampling.token_counts import TokenCounts
from kvferry.kernels import selection
from kvferry.kernels.contract import MemoryUse
from kvferry.kernels.cuda import gpus
from kvferry.kernels.registry import Gpu
from support import plugins, simulation
from support.gpu import CountedStreams, DenseAttention
from support.models import greedy, judge, largest_error, random_model, random_prompt, tiny, tiny_chat_model

GIB = 1 << 30
SMALL = {"skip_tokenizer_init": True, "max_model_len": 96, "max_num_seqs": 6, "max_num_batched_tokens": 24}


@pytest.fixture(autouse=True)
def registered(tmp_path, monkeypatch):
    """test_backend.py holds these back ends to the reference, so their self-tests would only take time."""
    monkeypatch.syspath_prepend(plugins.register(tmp_path, "SIMULATED", "SIMULATED_CARD"))
    monkeypatch.setattr(selection, "failure_of", lambda test, retry=False: None)


def generate(name, prompts, params, **settings):
    with LLM(tiny(name), **SMALL | {"num_kv_blocks": 64} | settings) as llm:
        return llm.generate(prompts, params, use_tqdm=False), llm


@pytest.mark.parametrize("name", ["gemma2", "qwen3", "opt-350m", "gpt2"])
def test_overlapped_graphs_match_transformers_through_swaps_and_cached_prefixes(name):
    prompts = [random_prompt(length, seed) for seed, length in ((0, 40), (1, 12), (2, 30), (0, 40), (3, 1))]
    outputs, llm = generate(name, prompts, greedy(30), num_kv_blocks=12 if name == "gemma2" else 9)
    assert max(largest_error(judge(tiny(name)), output) for output in outputs) < 1e-3
    assert llm.counters.swapped_in_blocks and llm.engine.executor.runner.backend.streams.replays > 20


def test_speculation_turns_overlap_off_and_matches_transformers():
    params = SamplingParams(max_tokens=50, seed=0, temperature=2, logprobs=2, logit_bias={5: 50.0, 9: 50.0})
    outputs, llm = generate("gemma2", [random_prompt(20), random_prompt(7, 1)], params, speculative_tokens=4)
    assert max(largest_error(judge(tiny("gemma2")), output) for output in outputs) < 1e-3
    assert not llm.engine.overlaps and 0 < llm.counters.accepted_tokens < llm.counters.guessed_tokens


def test_every_sampling_setting_gives_the_tokens_of_the_plain_sampler():
    settings = [
        {"temperature": 0},
        {"temperature": 0, "top_k": 3, "logprobs": 0},
        {"top_k": 5, "logprobs": 3},
        {"top_p": 0.6, "min_p": 0.05},
        {"temperature": 2.0, "min_p": 0.4, "top_k": 300},
        {"n": 3, "logprobs": 2, "prompt_logprobs": 2},
        {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "presence_penalty": 0.5},
        {"logit_bias": {7: 100}, "stop_token_ids": [7], "min_tokens": 5},
        {"max_tokens": 0, "prompt_logprobs": 1},
        {"max_tokens": 1},
    ]
    params = [SamplingParams(**{"seed": seed, "max_tokens": 12} | each) for seed, each in enumerate(settings)]
    prompts = [random_prompt(5 + 4 * seed, seed) for seed in range(len(params))]
    ours, theirs = (generate("llama", prompts, params, attention_backend=name)[0] for name in ("auto", "reference"))

    def entries(output):
        rows = [*(output.prompt_logprobs or []), *(row for each in output.outputs for row in each.logprobs or [])]
        return [(token, entry.rank, entry.logprob) for row in rows for token, entry in (row or {}).items()]

    for our, their in zip(ours, theirs, strict=True):
        assert [(each.token_ids, each.finish_reason) for each in our.outputs] == [
            (each.token_ids, each.finish_reason) for each in their.outputs
        ]
        assert entries(our) == [(token, rank, pytest.approx(value, abs=1e-4)) for token, rank, value in entries(their)]
    assert len(ours[7].outputs[0].token_ids) == 6 and entries(ours[8])


@pytest.mark.parametrize(
    ("settings", "params", "carried"),
    [
        ({}, {}, 9),
        ({"enforce_eager": True}, {}, 0),
        ({}, {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {4: 1}, "min_tokens": 3}, 9),
        ({}, {"structured_outputs": {"regex": "[a-z]{20}"}}, 9),
        ({}, {"bad_words": ["ab"]}, 9),
    ],
    ids=str,
)
def test_each_decode_step_is_started_before_the_last_token_is_read(monkeypatch, settings, params, carried):
    seen, build = [], BatchBuilder.build
    monkeypatch.setattr(BatchBuilder, "build", lambda *given: seen.append(batch := build(*given)) or batch)
    tokens = []
    for backend in ("reference", "auto"):
        seen.clear()
        given = SMALL | settings | {"skip_tokenizer_init": False, "num_kv_blocks": 8, "attention_backend": backend}
        with LLM(tiny_chat_model("llama"), **given) as llm:
            tokens.append(llm.generate(random_prompt(10), greedy(10, **params))[0].outputs[0].token_ids)
    assert len(seen) == 10 and tokens[0] == tokens[1]
    assert sum(batch.token_ids.tolist() == [~0] for batch in seen) == carried


@pytest.mark.parametrize("is_broken", [False, True])
def test_penalties_are_those_of_the_plain_sampler_through_forks_and_swaps(monkeypatch, caplog, is_broken):
    if is_broken:
        monkeypatch.setattr(TokenCounts, "add", lambda *_: None)
    kinds = [{"repetition_penalty": 1.7}, {"presence_penalty": 1.5, "n": 2}, {}, {"frequency_penalty": -0.4}] * 2
    params = [SamplingParams(seed=n, max_tokens=20 + 5 * n, top_k=8, **each) for n, each in enumerate(kinds)]
    prompts = [random_prompt(30 - 3 * seed, seed, vocabulary=20) for seed in range(len(params))]
    theirs, _ = generate("llama", prompts, params, attention_backend="reference")
    ours, llm = generate("llama", prompts, params, num_kv_blocks=12)
    assert [each.outputs for each in ours] == [each.outputs for each in theirs] and llm.counters.preemptions
    assert llm.engine.overlaps and ("Penalties are counted on the host" in caplog.text) == is_broken


def test_a_step_that_ran_past_a_stop_leaves_no_trace():
    prompt = random_prompt(30)
    with LLM(tiny("llama"), num_kv_blocks=8, **SMALL) as llm:
        stopped = SamplingParams(temperature=0, logit_bias={7: 100}, stop_token_ids=[7], min_tokens=1, logprobs=0)
        (first,) = llm.generate(prompt, stopped, use_tqdm=False)
        assert len(first.outputs[0].token_ids) == llm.counters.generated_tokens == 2
        longer = {"prompt_token_ids": [*prompt["prompt_token_ids"], *first.outputs[0].token_ids, 9, 9]}
        (second,) = llm.generate(longer, greedy(8), use_tqdm=False)
        assert largest_error(judge(tiny("llama")), second) < 1e-3
        assert llm.cache_manager.replicas["local"].tables.counts().held == 0


@pytest.mark.slow
def test_two_ranks_carry_the_same_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{plugins.__file__.rpartition('/support')[0]}")
    prompts = [random_prompt(30), random_prompt(9, 1), random_prompt(5, 2)]
    outputs, llm = generate("gemma2", prompts, greedy(12), tensor_parallel_size=2, attention_backend="simulated")
    assert llm.engine.overlaps
    assert max(largest_error(judge(tiny("gemma2")), output) for output in outputs) < 1e-3


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 40), marks=pytest.mark.slow)], ids=str)
def test_overlap_survives_aborts_preemptions_drains_and_lost_messages(monkeypatch, seeds):
    monkeypatch.setattr(simulation.ToyModel, "carried", 0)
    totals = Counter()
    for seed in seeds:
        world, chance = simulation.World(seed, replicas=2, tier=seed % 2, faults=0.05), random.Random(seed).random
        for _ in range(300):
            for action, probability in ((world.submit, 0.16), (world.abort, 0.01), (world.restart_manager, 0.005)):
                if chance() < probability:
                    action()
            if chance() < 0.01:
                world.replace_replica(drain=chance() < 0.7)
            for engine in world.engines.values():
                engine.overlaps = True
            world.tick()
        world.finish()
        totals += world.totals()
    assert simulation.ToyModel.carried > totals["generated_tokens"] / 2
    assert all(totals[kind] for kind in ("aborts", "swapped_in_blocks", "copied_blocks", "migrations", "rollbacks"))


@pytest.fixture
def card(monkeypatch):
    def plug(name="A100", capability=(8, 0), peak=0, spare=1 << 40):
        monkeypatch.setattr(gpus, "describe_gpu", lambda _: Gpu(name, capability, GIB))
        monkeypatch.setattr(gpus, "require_gpus", lambda _: None)
        monkeypatch.setattr(CountedStreams, "use", MemoryUse(peak, spare))

    return plug


@pytest.mark.parametrize(
    ("spare", "kv_bytes"), [(GIB, 2 << 20), (GPU_RESERVE + (1 << 20), 1 << 20)], ids=["alone", "beside another process"]
)
def test_the_cache_gets_what_the_measured_peak_leaves(card, spare, kv_bytes):
    card(peak=GIB // 2 - (2 << 20), spare=spare)
    _, llm = generate(
        "llama", random_prompt(5), greedy(2), device="cuda", gpu_memory_utilization=0.5, num_kv_blocks=None
    )
    store = llm.engine.executor.runner.store
    assert store.num_blocks == kv_bytes // store.shape.block_bytes


def test_the_peak_is_measured_after_the_largest_steps(card, monkeypatch):
    card()
    seen, attend = set(), DenseAttention.attend

    def watch(kernel, queries, cache, layer, step):
        seen.add((len(queries), step.sequences, int(step.host_lengths.max())))
        return attend(kernel, queries, cache, layer, step)

    monkeypatch.setattr(DenseAttention, "attend", watch)
    LLM(tiny("llama"), device="cuda", num_kv_blocks=8, **SMALL).close()
    assert seen == {(24, 1, 96), (24, 6, 96), (6, 6, 96)}


def test_too_little_gpu_memory_is_an_error_with_a_remedy(card, monkeypatch):
    card(peak=GIB)
    with pytest.raises(ConfigError, match=r"doesn't fit.*gpu_memory_utilization"):
        LLM(tiny("llama"), device="cuda", **SMALL)

    def attend(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(DenseAttention, "attend", attend)
    with pytest.raises(ConfigError, match=r"24 tokens at a context of 96.*Lower max_num_batched_tokens"):
        LLM(tiny("llama"), device="cuda", **SMALL)


@pytest.mark.parametrize(
    ("name", "capability", "dtype", "said"),
    [
        ("llama", (8, 0), torch.bfloat16, []),
        ("llama", (7, 5), torch.float16, ["The card has no bfloat16. Using float16."]),
        ("gemma2", (7, 0), torch.float32, ["activations overflow float16. Using float32."]),
    ],
)
def test_the_dtype_is_one_that_the_card_and_the_model_can_bear(card, tmp_path, caplog, name, capability, dtype, said):
    card("card", capability)
    random_model(name).bfloat16().save_pretrained(tmp_path / "model")
    with LLM(tmp_path / "model", device="cuda", num_kv_blocks=16, **SMALL) as llm:
        assert len(caplog.messages) == len(said) and all(map(str.endswith, caplog.messages, said))
        assert llm.engine.executor.runner.store.shape.dtype == llm.engine.codec.shapes[0].dtype == dtype
    if said:
        with pytest.raises(ConfigError, match=f"Set dtype to {str(dtype).removeprefix('torch.')}"):
            LLM(tmp_path / "model", device="cuda", dtype="bfloat16", **SMALL)


def test_batch_invariant_takes_a_back_end_that_keeps_it_or_is_refused():
    with LLM(tiny("llama"), batch_invariant=True, num_kv_blocks=64, **SMALL) as llm:
        assert llm.engine.executor.runner.backend.name == "cpu"
    with pytest.raises(ConfigError, match="'simulated' can't be used: it isn't batch-invariant"):
        LLM(tiny("llama"), batch_invariant=True, attention_backend="simulated", **SMALL)
