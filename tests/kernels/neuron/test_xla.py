"""On a NeuronCore if there is one, and otherwise on XLA's CPU device. `scripts/test-neuron` runs them."""

import os
import subprocess
import sys

import pytest
import torch

from kvferry.engine import LLM, SamplingParams
from kvferry.kernels.conformance import CACHE_CHECKS, COMPUTE_CHECKS, FEATURE_CHECKS, Case, Trial
from kvferry.kernels.devices import Placement
from kvferry.kernels.neuron.cores import visible_cores
from kvferry.kernels.registry import candidates, installed
from support.models import (
    SMOLLM,
    downloaded,
    expected_logprobs,
    greedy,
    judge,
    largest_error,
    random_prompt,
    tiny,
    tiny_chat_model,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xla,
    pytest.mark.skipif(not installed("torch-xla"), reason="torch-xla needs torch 2.9: scripts/test-neuron runs this"),
]
BACKEND = "neuron" if visible_cores() else "xla-cpu"
PROMPTS = ["Hello, my name is", "The president of the United States is", "The capital of France is", "The future is"]


@pytest.fixture(autouse=True)
def two_cpu_devices(monkeypatch):
    """XLA starts once in a process, and some of these tests have two ranks."""
    monkeypatch.setenv("CPU_NUM_DEVICES", os.environ.get("CPU_NUM_DEVICES", "2"))


def load(model, **settings):
    return LLM(model, device="neuron", attention_backend=BACKEND, **{"dtype": "float32"} | settings)


def compiles_and_fallbacks():
    from torch_xla.debug import metrics

    return metrics.metric_data("CompileTime")[0], metrics.executed_fallback_ops()


@pytest.mark.parametrize(
    ("case", "checks"),
    [
        pytest.param(Case(), CACHE_CHECKS | COMPUTE_CHECKS, id="float32"),
        pytest.param(Case(4, 4, 24, 32, torch.bfloat16, masks=((True, True),)), CACHE_CHECKS, id="bfloat16"),
    ],
)
def test_conformance(case, checks):
    backend = next(each for each in candidates() if each.name == BACKEND).open(Placement())
    for check in checks.values():
        check(Trial(backend, case))
    assert compiles_and_fallbacks()[1] == []


def test_the_cpu_device_runs_without_functionalization_as_neuron_does():
    """In a new process, since XLA reads the variable once and `scripts/test-neuron` sets it."""
    program = (
        "import torch; from kvferry.kernels import devices; from kvferry.kernels.neuron import runtime;"
        "device = runtime.open_xla_cpu(devices.Placement()).device;"
        "print(torch._is_functional_tensor(torch.zeros(1).to(device)))"
    )
    env = {name: value for name, value in os.environ.items() if name != "XLA_DISABLE_FUNCTIONALIZATION"}
    run = subprocess.run([sys.executable, "-P", "-c", program], env=env, capture_output=True, text=True)
    assert run.stdout == "False\n", run.stderr


@pytest.mark.parametrize(("name", "blocks", "ranks"), [("mistral", 20, 1), ("gemma2", 40, 2)])
def test_mixed_traffic_matches_transformers_and_compiles_nothing_after_start_up(name, blocks, ranks):
    limits = {"max_model_len": 300, "max_num_seqs": 16, "max_num_batched_tokens": 48, "num_kv_blocks": blocks}
    with load(tiny(name), skip_tokenizer_init=True, tensor_parallel_size=ranks, **limits) as llm:
        in_this_process = ranks == 1 or BACKEND == "xla-cpu"
        compiles = compiles_and_fallbacks()[0] if in_this_process else None
        outputs = [llm.generate(random_prompt(40), greedy(12))[0] for _ in range(2)]
        assert [output.num_cached_tokens for output in outputs] == [0, 32]
        crowd = [random_prompt(length, length) for length in (270, *range(1, 14), 33, 70)]
        outputs += llm.generate(crowd, greedy(25))
        forks = SamplingParams(n=3, seed=1, top_p=0.9, top_k=20, max_tokens=9, prompt_logprobs=2, logprobs=2)
        outputs += llm.generate(random_prompt(75, seed=1), forks)
        counters = llm.counters
        assert min(counters.copied_blocks, counters.swapped_out_blocks, counters.swapped_in_blocks) > 0
        if in_this_process:
            assert compiles_and_fallbacks() == (compiles, [])
    assert max(largest_error(judge(tiny(name)), output) for output in outputs) < 1e-3


@pytest.mark.parametrize("feature", next(each.features for each in candidates() if each.name == BACKEND))
def test_each_feature_that_it_lists(feature):
    backend = next(each for each in candidates() if each.name == BACKEND).open(Placement())
    FEATURE_CHECKS[feature](Trial(backend, Case()))
    assert compiles_and_fallbacks()[1] == []


@pytest.mark.parametrize(("name", "ranks"), [("gpt-oss", 2), ("gemma4", 1)])
def test_a_later_family_matches_transformers_cold_cached_and_swapped(name, ranks):
    limits = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 32, "num_kv_blocks": 14}
    with load(tiny(name), skip_tokenizer_init=True, tensor_parallel_size=ranks, **limits) as llm:
        outputs = [llm.generate(random_prompt(40), greedy(4))[0] for _ in range(2)]
        outputs += llm.generate([random_prompt(9 + seed, seed) for seed in range(4)], greedy(40))
        assert outputs[1].num_cached_tokens == 32 and llm.counters.swapped_in_blocks > 0
    assert max(largest_error(judge(tiny(name)), output) for output in outputs) < 1e-3


def test_a_step_and_a_copy_write_the_cache_in_place():
    import torch_xla

    def addresses():
        torch_xla.core.xla_model.wait_device_ops()
        return [torch_xla._XLAC._unsafe_buffer_pointer(pages) for pages in store.pages]

    with load(tiny("mistral"), skip_tokenizer_init=True, max_model_len=32, max_num_seqs=1, num_kv_blocks=9) as llm:
        store = llm.engine.executor.runner.store
        before = addresses()
        for action in (lambda: llm.generate(random_prompt(20), greedy(1)), lambda: store.copy([0, 1], [7, 8])):
            action()
            assert addresses() == before
        assert store.export_blocks(range(9)).any()


def test_one_sequence_in_one_large_block_on_two_ranks():
    model = tiny_chat_model("mistral")
    settings = {"max_num_seqs": 1, "max_model_len": 128, "block_size": 128, "tensor_parallel_size": 2}
    with load(model, kv_cache_size="8MiB", **settings) as llm:
        outputs = llm.generate(PROMPTS, SamplingParams(temperature=0.8, top_p=0.95, seed=0, logprobs=3))
    assert [output.prompt for output in outputs] == PROMPTS
    assert max(largest_error(judge(model), output) for output in outputs) < 1e-3


def test_smollm2_matches_transformers():
    with load(SMOLLM, max_model_len=32, max_num_seqs=4, kv_cache_size="32MiB") as llm:
        outputs = llm.generate(PROMPTS, greedy(16))
    model = judge(downloaded(SMOLLM))
    for output in outputs:
        prompt, reply = output.prompt_token_ids, output.outputs[0].token_ids
        assert expected_logprobs(model, prompt + reply)[len(prompt) - 1 : -1].argmax(-1).tolist() == reply
        assert largest_error(model, output) < 1e-3
