"""LoRA adapters in one engine, with PEFT as the judge."""

import random
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvferry.engine import ConfigError, InvalidRequest, LoRARequest, SamplingParams
from kvferry.engine.adapter import Adapter
from kvferry.engine.lora import files, rank
from kvferry.engine.lora.peft import check_adapter
from kvferry.engine.lora.slots import AdapterSlots
from kvferry.engine.lora.targets import base_modules
from kvferry.engine.request import Request
from support.adapters import ATTENTION, KINDS, adapted, save_adapter
from support.models import edit_json, greedy, judge, largest_error, quick_llm, random_model, random_prompt, tiny

pytestmark = pytest.mark.usefixtures("without_self_test")
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def llm():
    with quick_llm(tiny("llama"), enable_lora=True, max_loras=2, max_cpu_loras=2) as llm:
        yield llm


def generate(llm, adapters, prompt=None, params=None):
    prompts = [prompt or random_prompt(20 + 7 * number, number) for number in range(len(adapters))]
    return llm.generate(prompts, params or greedy(6), lora_request=adapters, use_tqdm=False)


def copied(folder, kind="plain", seed=0):
    shutil.copytree(adapted(kind, seed=seed)[0].lora_path, folder, dirs_exist_ok=True)
    return LoRARequest("copy", 1, str(folder))


def checked(llm, lora, **options):
    base = base_modules("tiny", llm.resolved.spec, llm.resolved.settings)
    return check_adapter(lora.lora_name, lora.lora_path, base, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_loras": 1, "max_num_batched_tokens": 16, "speculative_tokens": 2},
        {"attention_backend": "cpu"},
        pytest.param({"attention_backend": "cpu", "tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_one_batch_of_adapters_and_the_base_model_matches_peft(settings):
    loras, judges = zip(*map(adapted, KINDS), (None, judge(tiny("llama"))), strict=True)
    with quick_llm(tiny("llama"), enable_lora=True, **settings) as llm:
        outputs = generate(llm, loras * 2)
    for model, output in zip(judges * 2, outputs, strict=True):
        assert largest_error(model, output) < 1e-3
    assert all(largest_error(judges[-1], output) > 0.05 for output in outputs[:3])


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["gpt2", "opt", "phi3", "gemma4", "qwen3.5", "qwen3-next"])
def test_every_kind_of_layer_takes_adapters(family, tmp_path):
    base = random_model(family)
    linear = [name for name, each in base.named_modules() if type(each).__name__ in ("Linear", "Conv1D")]
    base.config.model_type = "plain"  # or else PEFT would add the routed experts
    model = save_adapter(tmp_path, base, r=3, target_modules="|".join(name for name in linear if name != "lm_head"))
    with quick_llm(tiny(family), enable_lora=True) as llm:
        [output] = generate(llm, [LoRARequest("all", 1, str(tmp_path))])
    assert largest_error(model, output) < 1e-3


def test_a_request_has_the_same_bits_whatever_adapters_are_beside_it():
    loras = [None, *(adapted(kind)[0] for kind in KINDS)]
    settings = {"attention_backend": "cpu", "enable_prefix_caching": False, "dtype": "bfloat16"}
    prompt, params = random_prompt(30), SamplingParams(max_tokens=6, n=2, seed=3, logprobs=3, ignore_eos=True)
    with quick_llm(tiny("llama"), **settings) as llm:
        alone = generate(llm, [None], prompt, params)
    with quick_llm(tiny("llama"), enable_lora=True, max_loras=1, **settings) as llm:
        alone += [generate(llm, [lora], prompt, params)[0] for lora in loras[1:]]
    with quick_llm(tiny("llama"), enable_lora=True, max_lora_rank=40, max_num_batched_tokens=23, **settings) as llm:
        together = generate(llm, loras[::-1], prompt, params)[::-1]
    assert [each.outputs for each in together] == [each.outputs for each in alone]


def test_blocks_are_shared_by_contents_and_never_by_name(llm, tmp_path):
    def cached(lora):
        return generate(llm, [lora], random_prompt(40, 99))[0].num_cached_tokens

    first = copied(tmp_path)
    assert [cached(lora) for lora in (None, first, first, adapted("rslora")[0])] == [0, 0, 32, 0]
    assert cached(adapted()[0]) == 32
    edit_json(tmp_path / "adapter_config.json", lora_alpha=17)
    assert cached(first) == 0
    [output] = generate(llm, [copied(tmp_path, seed=1)], random_prompt(40, 99))
    assert output.num_cached_tokens == 0 and largest_error(adapted(seed=1)[1], output) < 1e-3


def test_preempted_sequences_keep_their_adapters():
    loras, judges = zip(*map(adapted, KINDS), strict=True)
    with quick_llm(tiny("llama"), enable_lora=True, kv_cache_size=None, num_kv_blocks=8) as llm:
        outputs = generate(llm, loras, params=greedy(40))
        assert llm.counters.preemptions
    assert max(map(largest_error, judges, outputs)) < 1e-3


def test_other_ways_to_save_an_adapter_give_the_same_results(llm, tmp_path):
    model = save_adapter(tmp_path / "bin", random_model("llama"), safe_serialization=False, **KINDS["plain"])
    wrapped = copied(tmp_path / "wrapped")
    tensors = load_file(tmp_path / "wrapped" / WEIGHTS)
    tensors = {name.replace(".layers.", ".language_model.layers."): each for name, each in tensors.items()}
    tensors["base_model.model.model.vision_tower.layers.0.q_proj.lora_A.weight"] = torch.ones(8, 5)
    save_file(tensors, tmp_path / "wrapped" / WEIGHTS)
    for output in generate(llm, [LoRARequest("bin", 1, tmp_path / "bin"), wrapped]):
        assert largest_error(model, output) < 1e-3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "base, config, cause",
    [
        ({"hidden_size": 48}, {}, r"has the shape \[.*another model"),
        ({"num_hidden_layers": 3}, {}, "adapts model.layers.2.*lacks.*another model"),
        ({"num_hidden_layers": 1}, {}, "include layers.1.*no weights.*another model"),
        ({}, {"r": 17}, "rank 17.*Raise max_lora_rank"),
        ({}, {"use_dora": True}, "use_dora = true.*Merge"),
        ({"attention_bias": True}, {"bias": "lora_only"}, 'bias = "lora_only"'),
        ({}, {"modules_to_save": ["norm"]}, "modules_to_save"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"target_modules": ["q_proj", "lm_head"]}, "tensor .*lm_head.*only these modules.*q_proj"),
        ({}, {"target_modules": ["embed_tokens"]}, "tensor .*embed_tokens"),
    ],
    ids=lambda given: str(given)[:30],
)
def test_an_adapter_that_cant_be_honoured_is_refused_with_the_cause(llm, tmp_path, base, config, cause):
    save_adapter(tmp_path, random_model("llama", **base), **{"target_modules": ATTENTION} | config)
    with pytest.raises(InvalidRequest, match=f"adapter 'mine' can't be loaded: .*{cause}"):
        generate(llm, [None, LoRARequest("mine", 1, str(tmp_path))])


@pytest.mark.parametrize(
    "damage, cause",
    [
        (shutil.rmtree, "doesn't exist"),
        (lambda folder: (folder / WEIGHTS).unlink(), f"has no {WEIGHTS}"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "damaged"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "has no adapter_config.json"),
        (lambda folder: edit_json(folder / "adapter_config.json", peft_type="IA3"), "peft_type is IA3"),
        (lambda folder: edit_json(folder / "adapter_config.json", r=4), "Correct r"),
        (lambda folder: edit_json(folder / "adapter_config.json", rank_pattern={"(": 2}), "rank_pattern"),
        (lambda folder: edit_json(folder / "adapter_config.json", use_something_new=True), "use_something_new"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(llm, tmp_path, damage, cause):
    lora = copied(tmp_path)
    damage(tmp_path)
    with pytest.raises(InvalidRequest, match=cause):
        generate(llm, [lora])


def test_lora_has_to_be_enabled_on_a_device_that_has_it():
    with quick_llm(tiny("llama")) as llm, pytest.raises(InvalidRequest, match="enable_lora=True"):
        generate(llm, [adapted()[0]])
    with pytest.raises(ConfigError, match="LoRA adapters.*cpu or cuda"):
        quick_llm(tiny("llama"), enable_lora=True, device="neuron", attention_backend="auto")


def engine_request(llm, name, adapter, max_tokens=4):
    plain = llm.limits.make_request(name, [5, 6, 7], greedy(max_tokens), random.Random(0), None)
    return replace(plain, adapter=adapter)


def test_a_slow_or_failing_read_costs_no_other_request_anything(llm, tmp_path, monkeypatch):
    lora, others_are_done = copied(tmp_path, seed=2), threading.Event()
    adapter, saved = checked(llm, lora), (tmp_path / WEIGHTS).read_bytes()
    (tmp_path / WEIGHTS).write_bytes(b"written over")
    monkeypatch.setattr(rank, "read_weights", lambda each: others_are_done.wait(60) and files.read_weights(each))
    ends = []
    for event in llm.run([engine_request(llm, "adapted", adapter), engine_request(llm, "plain", None)]):
        if event.finish_reason:
            ends.append(event)
            others_are_done.set()
    assert [(end.request_id, end.finish_reason) for end in ends] == [("plain", "length"), ("adapted", "error")]
    assert "has changed or gone" in ends[1].error
    (tmp_path / WEIGHTS).write_bytes(saved)
    assert largest_error(adapted(seed=2)[1], generate(llm, [lora])[0]) < 1e-3


def test_a_copy_outlasts_the_folder_within_a_budget(llm, tmp_path, monkeypatch):
    monkeypatch.setenv("KVFERRY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(files, "COPY_BYTES", 1)
    versions = []
    for seed in range(2):
        versions.append(checked(llm, copied(tmp_path / "adapter", seed=seed), keep_copy=True))
        files.read_weights(versions[-1])
    shutil.rmtree(tmp_path / "adapter")
    assert files.read_weights(versions[1]) == Path(adapted(seed=1)[0].lora_path, WEIGHTS).read_bytes()
    with pytest.raises(ConfigError):
        files.read_weights(versions[0])


class SlowRanks:
    """Each read ends at some later call."""

    def __init__(self, chance):
        self.chance, self.ready, self.slots, self.reads = chance, set(), {}, 0

    def keep(self, adapters):
        digests = sorted(adapter.digest for adapter in adapters)
        ready = {digest for digest in digests if digest in self.ready or self.chance.random() < 0.5}
        self.ready, self.reads = ready, self.reads + len(ready - self.ready)
        return dict.fromkeys(ready)

    def fill(self, slot, digest):
        assert digest in self.ready
        self.slots[slot] = digest


def stand_in(name, adapter):
    adapter = Adapter(str(adapter), "", None, "", str(adapter), "")
    return Request(str(name), [], SamplingParams(), frozenset(), {}, adapter=adapter)


@pytest.mark.parametrize("seed", range(10))
def test_no_request_starves_or_runs_with_another_adapter(seed):
    chance = random.Random(seed)
    ranks = SlowRanks(chance)
    slots, live, longest = AdapterSlots(ranks, slots=2, kept=3), {}, 0
    for step in range(1500):
        if step < 1400:  # two adapters are always busy, and others come now and then
            request = stand_in(step, step % 2 if step % 20 else chance.randrange(2, 9))
            live[step] = request, 0
            slots.enter(request)
        assert not slots.assign()
        for arrival, (request, ran) in list(live.items()):
            if request.id not in slots.waiting:
                assert ranks.slots[slots.slot_of(request)] == request.adapter.digest
                live[arrival] = request, ran + 1
            if ran == 5 or chance.random() < 0.005:
                slots.leave(live.pop(arrival)[0])
                longest = max(longest, step - arrival)
        assert len(ranks.ready) <= 3 + 2
    assert not live and longest < 50
    assert len(ranks.ready) == 3 and {stand_in(0, busy).adapter.digest for busy in range(2)} <= ranks.ready
