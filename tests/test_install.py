"""The package as users get it: in a clean environment, far from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from support.dockerfile import run_stage
from support.models import tiny_chat_model
from support.servers import ROOT, launched

pytestmark = pytest.mark.slow


class Environment:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        subprocess.run([sys.executable, "-m", "venv", self.bin.parent], check=True)
        self.variables = {"PATH": f"{self.bin}:{os.defpath}", "PYTHONPATH": ""}
        # Python compiles only the modules that are imported, and keeps them.
        self.variables |= {"PIP_COMPILE": "0", "PYTHONDONTWRITEBYTECODE": ""}

    def run(self, *command):
        done = subprocess.run(command, cwd=self.folder, env=os.environ | self.variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def files(self):
        (package,) = self.bin.parent.glob("lib/*/site-packages/kvferry")
        return {path.relative_to(package) for path in package.rglob("*.*") if "__pycache__" not in path.parts}

    def check_serving(self):
        arguments = (str(tiny_chat_model("llama")), "--num-kv-blocks", "64", "--threads", "1")
        with launched(
            *arguments, command=(self.bin / "kvferry", "serve"), cwd=self.folder, env=self.variables
        ) as server:
            body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "ignore_eos": True}
            reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
            assert reply["usage"]["completion_tokens"] == 5
            assert server.process.interrupt() == 0


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """What the Dockerfile's CPU target installs. torch comes from pip's own index, as it does for scripts/setup."""
    folder = tmp_path_factory.mktemp("image")
    environment = Environment(folder)
    for stage in ("wheel", "cpu"):
        run_stage(stage, folder, os.environ | environment.variables, TORCH_INDEX="")
    shutil.rmtree(folder / "wheel")
    yield environment
    shutil.rmtree(folder)


def source_files():
    paths = (path for layer in ("cluster", "deployments", "engine", "kernels") for path in (ROOT / layer).rglob("*.*"))
    return {path.relative_to(ROOT) for path in paths if "__pycache__" not in path.parts}


def test_the_wheel_that_the_dockerfile_installs_serves(image):
    image.run("python", "-m", "pip", "check")
    assert image.files() == source_files()
    image.check_serving()


@pytest.mark.extended
def test_an_install_from_a_git_url_serves(image, tmp_path):
    # A repository of the working tree, so that what is not yet committed is tested too.
    git = ("git", f"--git-dir={tmp_path}", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email=")
    for step in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "--message=Test"]):
        image.run(*git, *step)
    image.run("python", "-m", "pip", "uninstall", "--yes", "kvferry")
    assert not (image.bin / "kvferry").exists()
    image.run("python", "-m", "pip", "install", f"git+{tmp_path.as_uri()}")
    assert image.files() == source_files()
    image.check_serving()
