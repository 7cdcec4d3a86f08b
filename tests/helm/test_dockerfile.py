"""tests/test_install.py runs the CPU target's steps."""

import subprocess
import tomllib
from importlib.metadata import version

import yaml

from support.chart import CHART, EXAMPLES, needs
from support.dockerfile import stages
from support.servers import ROOT

VALUES = yaml.safe_load((CHART / "values.yaml").read_text())
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TARGETS = ("cpu", "cuda", "neuron")


@needs("hadolint")
def test_hadolint_finds_nothing():
    done = subprocess.run(
        ["hadolint", "--failure-threshold=style", ROOT / "Dockerfile"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "")


def test_the_images_have_the_ray_that_the_chart_names_and_the_tests_use():
    assert ("ARG", f"RAY_VERSION={VALUES['rayVersion']}") in stages()["wheel"]
    assert f"\nray=={VALUES['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert version("ray") == VALUES["rayVersion"]


def test_the_images_run_as_the_charts_user():
    for target in TARGETS:
        assert dict(stages()[target])["USER"] == str(VALUES["podSecurityContext"]["runAsUser"])


def test_the_chart_names_this_versions_images():
    examples = [yaml.safe_load((CHART / "examples" / f"{name}.yaml").read_text()) for name in EXAMPLES]
    images = {VALUES["image"], *(pool["image"] for example in examples for pool in example["pools"].values())}
    assert images == {f"kvferry:{PROJECT['version']}-{target}" for target in TARGETS}
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == PROJECT["version"]


def test_the_cuda_images_extras_exist():
    assert (
        set(dict(stages()["cuda"])["ARG"].removeprefix("EXTRAS=").split(",")) <= PROJECT["optional-dependencies"].keys()
    )
