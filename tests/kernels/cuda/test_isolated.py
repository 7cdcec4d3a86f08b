"""Runs each file of `isolated/` in a process of its own: they set up Triton, or a library, for good."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvferry.kernels.compile_caches import FLASH_ATTENTION_SWITCH, FOLDERS

LIBRARIES = Path(sys.prefix, "gpu-libraries")
HOPPER = {"FLASH_ATTENTION_ARCH": "sm_90", "CUTE_DSL_ARCH": "sm_90a", "FLASH_ATTENTION_NUM_SMS": "132"}
WHEELS = ["wheels", "wheels/nvidia_cutlass_dsl/dsl_packages"]
# The module or the folders that each needs, and its environment.
FILES = {
    "triton_interpreted": ("triton", [], {"TRITON_INTERPRET": "1"}),
    "triton_compiled": ("triton", [], {}),
    "with_xformers": ("xformers", [], {}),
    "with_flash_attn_2": (None, ["flash-attn-2"], {}),
    "with_flash_attn_4": (None, WHEELS, HOPPER),
    "with_flashinfer": (None, WHEELS, {"FLASHINFER_CUDA_ARCH_LIST": "8.0"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_in_a_process_of_its_own(name, tmp_path):
    module, folders, variables = FILES[name]
    if module and not importlib.util.find_spec(module):
        pytest.skip(f"{module} has no build for this platform")
    if folders and not (LIBRARIES / "recipe").exists():
        pytest.skip("the real library is needed: run scripts/setup-gpu-libraries, on x86-64 Linux")
    caches = dict.fromkeys((*FOLDERS, "KVFERRY_CACHE_DIR"), str(tmp_path)) | {FLASH_ATTENTION_SWITCH: "1"}
    path = {"PYTHONPATH": os.pathsep.join(str(LIBRARIES / folder) for folder in folders)} if folders else {}
    # Without conftest.py, whose imports would only take time.
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "--disable-warnings"]
    file = Path(__file__).parent / "isolated" / f"{name}.py"
    env = os.environ | variables | caches | path | {"OMP_NUM_THREADS": "1"}
    run = subprocess.run([*command, file], env=env, capture_output=True, text=True)
    assert run.returncode == 0 and "skipped" not in run.stdout.splitlines()[-1], run.stdout + run.stderr


def test_every_isolated_file_is_run():
    assert {path.stem for path in (Path(__file__).parent / "isolated").glob("*.py")} == FILES.keys()
