import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_check import __main__ as command
from gpu_check import checks, formats, race, variants
from kvferry.engine import LLM
from kvferry.kernels import registry, selection
from support import plugins
from support.models import random_model

ROOT = Path(__file__).parents[3]
PLAIN = registry.Candidate("plain", "cpu", "support.gpu:open_simulated", features=tuple(registry.FEATURES))
pytestmark = pytest.mark.slow


def gpu_check(*arguments, **env):
    return subprocess.run(
        [ROOT / "scripts/gpu-check", *arguments], env=os.environ | env, capture_output=True, text=True
    )


@pytest.mark.extended
def test_a_rehearsal_passes_a_sound_back_end_and_fails_a_wrong_one(tmp_path):
    path = os.pathsep.join([plugins.register(tmp_path, "SIMULATED", "WRONG"), str(ROOT / "tests")])
    run = gpu_check("--rehearse", "--backend=simulated", "--backend=wrong", "--family=gemma2", PYTHONPATH=path)
    assert run.returncode == 1, run.stderr
    assert len(re.findall(r"^passed +simulated", run.stdout, re.M)) == 4, run.stdout + run.stderr
    failed = re.findall(r"^FAILED +(\w+)", run.stdout, re.M)
    assert set(failed) == {"wrong", "in"} and "prefix_prefill gave wrong numbers" in run.stdout
    for figure in (
        r"decode [\d.]+ tokens/s: \d+%",
        r"prefill \d+ tokens/s: \d+%",
        r"swap [\d.]+ GB/s",
        "transformers 5",
        r"cpu +int8, tokens/s: single [\d.]+, batch32",
    ):
        assert re.search(figure, run.stdout), run.stdout


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_text"])
def test_the_expert_model_and_the_hybrid_are_checked(tmp_path, monkeypatch, family):
    monkeypatch.setattr(plugins, "PLAIN", PLAIN, raising=False)
    monkeypatch.syspath_prepend(plugins.register(tmp_path / "plugins", "PLAIN"))
    monkeypatch.setattr(selection, "failure_of", lambda test, retry=False: None)
    monkeypatch.setattr(checks, "first_failure", lambda test: None)  # test_backend.py runs those checks
    monkeypatch.setattr(checks, "ON_CPU", "reference")
    results = list(checks.check(PLAIN, family, None, str(tmp_path / "model")))
    assert [passed for passed, _ in results] == [True] * 4, results


@pytest.mark.parametrize(("name", "same"), [("cpu", True), ("reference", False)])
def test_the_check_of_equal_bits_tells_an_invariant_back_end_from_another(tmp_path, monkeypatch, name, same):
    monkeypatch.setattr(selection, "failure_of", lambda test, retry=False: None)
    random_model("llama", vocab_size=checks.VOCABULARY, max_position_embeddings=512).save_pretrained(tmp_path)
    with LLM(tmp_path, attention_backend=name, skip_tokenizer_init=True, num_kv_blocks=64) as llm:
        assert checks._same_bits(llm)[0] == same


def test_the_workloads_are_timed_and_profiled(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(selection, "failure_of", lambda test, retry=False: None)

    def job(_deadline, _module, device, engine, *more):
        race.main(device, "reference", *more)
        return True

    monkeypatch.setattr(command, "_job", job)
    arguments = ["--rehearse", "--shape=llama8b", "--part=workloads", "--part=profiles", "--batch-invariant"]
    monkeypatch.setattr(sys, "argv", ["gpu-check", *arguments])
    assert command.main() == 0
    said = capsys.readouterr().out
    assert re.search(r"llama8b, mixed: [\d.]+ tokens/s, [\d.]+ of batch_invariant's", said), said
    assert "geometric mean" in said and re.search(r"penalty: \d+ ms, the device busy for \d+%", said), said


def test_fp8_4_bits_and_lora_are_timed_beside_bfloat16(monkeypatch, capsys):
    monkeypatch.setattr(selection, "failure_of", lambda test, retry=False: None)
    monkeypatch.setattr(command, "_job", lambda _deadline, _module, *given: race.main(*given) or True)
    monkeypatch.setattr(variants, "ADAPTERS", 2)
    monkeypatch.setattr(sys, "argv", ["gpu-check", "--rehearse", "--part=variants"])
    assert command.main() == 0
    line = r"single: bfloat16 [\d.]+ tokens/s, fp8 [\d.]+x, int4 [\d.]+x, fp8_kv [\d.]+x, lora [\d.]+x"
    assert re.search(line, capsys.readouterr().out)


def test_each_format_is_checked_with_the_speed_ups_that_serve_it(monkeypatch):
    tests = []
    monkeypatch.setattr(formats, "describe_gpu", lambda _: registry.Gpu("H100", (9, 0), 80 << 30))
    monkeypatch.setattr(formats, "first_failure", tests.append)
    monkeypatch.setattr(command, "describe_gpu", formats.describe_gpu)
    monkeypatch.setattr(command, "_job", lambda _deadline, _module, *given: formats.main(*given) or True)
    monkeypatch.setattr(registry, "installed", lambda package: package == "triton")
    monkeypatch.setattr(sys, "argv", ["gpu-check", "--part=formats", "--format=fp8_blocks"])
    assert command.main() == 0
    assert ["batch_invariant" in test.options for test in tests] == [False, True]
    assert {"fp8_products", "fused_packed_experts", "fused_lora", "mixed_graphs"} < set(tests[0].options)
    assert {"packed_linear", "packed_experts", "lora", "capture"} < set(tests[0].checks)
    monkeypatch.setattr(formats, "first_failure", lambda _: "decode hung")
    with pytest.raises(SystemExit, match="decode hung"):
        formats.main("cuda", "triton", "fp8_kv")


def test_without_a_gpu_it_says_so():
    run = gpu_check(CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 1 and "torch sees no GPU" in run.stderr
