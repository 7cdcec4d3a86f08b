import os
import re
import subprocess
from pathlib import Path

import pytest

from support import plugins

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.slow


def gpu_check(*arguments, **env):
    return subprocess.run(
        [ROOT / "scripts/gpu-check", *arguments], env=os.environ | env, capture_output=True, text=True
    )


def test_a_rehearsal_passes_a_sound_back_end_and_fails_a_wrong_one(tmp_path):
    path = os.pathsep.join([plugins.register(tmp_path, "SIMULATED", "WRONG"), str(ROOT / "tests")])
    run = gpu_check("--rehearse", "--backend", "simulated", "--backend", "wrong", PYTHONPATH=path)
    assert run.returncode == 1, run.stderr
    assert len(re.findall(r"^passed +simulated", run.stdout, re.M)) == 6, run.stdout + run.stderr
    failed = re.findall(r"^FAILED +(\w+)", run.stdout, re.M)
    assert set(failed) == {"wrong", "in"} and "prefix_prefill gave wrong numbers" in run.stdout
    for figure in (
        r"decode [\d.]+ tokens/s: \d+%",
        r"prefill \d+ tokens/s: \d+%",
        r"swap [\d.]+ GB/s",
        "transformers 5",
    ):
        assert re.search(figure, run.stdout), run.stdout


def test_without_a_gpu_it_says_so():
    run = gpu_check(CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 1 and "torch sees no GPU" in run.stderr
