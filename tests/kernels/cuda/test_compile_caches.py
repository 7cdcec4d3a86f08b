"""Compiled kernels, downloads and the hub's token outlast the launcher's private home."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from kvferry.deployments import local_ray
from kvferry.deployments.commands import launcher
from kvferry.deployments.serve_file import ServeFile
from kvferry.kernels.compile_caches import FLASH_ATTENTION_SWITCH, FOLDERS, compile_cache_variables
from kvferry.kernels.devices import Placement
from kvferry.kernels.registry import installed
from support import plugins

LIBRARIES = Path(sys.prefix, "gpu-libraries")
WHEELS = [LIBRARIES / "wheels", LIBRARIES / "wheels/nvidia_cutlass_dsl/dsl_packages"]


@pytest.fixture(autouse=True)
def home(tmp_path):
    """The user's, with none of the variables set."""
    with mock.patch.dict(os.environ, HOME=str(tmp_path / "home")):
        for name in (*local_ray.PATH_VARIABLES, FLASH_ATTENTION_SWITCH, "HF_TOKEN"):
            os.environ.pop(name, None)
        yield tmp_path / "home"


def ask_in_private_home(tmp_path, imports, answers):
    (tmp_path / "private").mkdir()
    env = os.environ | local_ray.isolation(tmp_path / "private")
    program = f"import json; {imports}; print(json.dumps([str(each) for each in ({answers},)]))"
    run = subprocess.run([sys.executable, "-P", "-c", program], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.skipif(not installed("triton"), reason="Triton has no build for this platform")
@pytest.mark.parametrize(
    ("given", "folder"),
    [
        ({}, ".cache/kvferry/triton"),
        ({"KVFERRY_CACHE_DIR": "~/ours"}, "ours/triton"),
        ({"TRITON_CACHE_DIR": "$HOME/theirs"}, "theirs"),
        ({"TRITON_HOME": "~/theirs"}, "theirs/.triton/cache"),
    ],
)
def test_triton_keeps_its_kernels_in_our_cache_unless_the_user_chose_a_place(tmp_path, home, given, folder):
    os.environ.update(given)
    assert ask_in_private_home(tmp_path, "import triton", "triton.knobs.cache.dir") == [str(home / folder)]


@pytest.mark.slow
@pytest.mark.skipif(not (LIBRARIES / "recipe").exists(), reason="run scripts/setup-gpu-libraries, on x86-64 Linux")
def test_flashinfer_and_flash_attn_4_keep_their_kernels_in_our_cache(tmp_path, home):
    os.environ.update(PYTHONPATH=os.pathsep.join(map(str, WHEELS)), FLASHINFER_CUDA_ARCH_LIST="8.0")
    imports = (
        "from flashinfer.jit import env; from flash_attn.cute import interface; import quack.cache;"
        "from cutlass.base_dsl.cache_helpers import get_default_generated_ir_path as cute_path"
    )
    answers = "env.FLASHINFER_JIT_DIR, interface._flash_attn_fwd.compile_cache.cache_path, cute_path()"
    folders = ask_in_private_home(tmp_path, imports, f"{answers}, quack.cache.CACHE_DIR")
    inside = [Path(folder).relative_to(home / ".cache/kvferry").parts[0] for folder in folders]
    assert inside == ["flashinfer", "flash-attn", "cute-dsl", "quack"]


@pytest.mark.parametrize(("given", "folder"), [({}, ".cache/huggingface"), ({"HF_HOME": "~/hf"}, "hf")])
def test_the_users_hub_token_and_downloads_are_found(tmp_path, home, given, folder):
    os.environ.update(given)
    (home / folder).mkdir(parents=True)
    (home / folder / "token").write_text("made-up")
    answers = ask_in_private_home(
        tmp_path, "import huggingface_hub as hub", "hub.get_token(), hub.constants.HF_HUB_CACHE"
    )
    assert answers == ["made-up", str(home / folder / "hub")]


def test_the_launcher_follows_the_variables_of_a_config(home, monkeypatch, tmp_path):
    seen = {}
    monkeypatch.setattr(launcher, "_serve", lambda *_: seen.update(os.environ))
    monkeypatch.setattr(launcher, "supervise", lambda serve: serve(tmp_path))
    given = {"KVFERRY_CACHE_DIR": "~/ours", "CUDA_CACHE_PATH": "/theirs", FLASH_ATTENTION_SWITCH: "0"}
    launcher.launch(ServeFile({"model": "some/model"}, env=given), "127.0.0.1", 0, 0)
    assert seen["HOME"] != str(home) and seen["KVFERRY_CACHE_DIR"] == str(home / "ours")
    assert (seen["CUDA_CACHE_PATH"], seen[FLASH_ATTENTION_SWITCH]) == ("/theirs", "0")
    assert {Path(seen[name]).parent for name in FOLDERS.keys() - given} == {home / "ours"}


def test_a_cuda_back_end_uses_our_cache_without_the_launcher_too(home):
    """A pod's home is lost with the pod."""
    replace(plugins.SIMULATED_CARD, device="cpu").open(Placement())
    assert not os.environ.keys() & FOLDERS
    plugins.SIMULATED_CARD.open(Placement())
    assert {Path(os.environ[name]).parent for name in FOLDERS} == {home / ".cache/kvferry"}


def test_a_cache_folder_that_cannot_be_written_leaves_the_libraries_their_own(tmp_path):
    (tmp_path / "file").touch()
    os.environ["KVFERRY_CACHE_DIR"] = str(tmp_path / "file" / "cache")
    assert compile_cache_variables() == {}
