import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["deployments", "cluster", "engine", "kernels"]


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_down(layer):
    forbidden = [f"kvferry.{above}." for above in LAYERS[: LAYERS.index(layer)]]
    forbidden += [] if layer == "cluster" else ["ray."]
    found = list(imports(layer))
    assert found
    assert [(path, name) for path, name in found if f"{name}.".startswith(tuple(forbidden))] == []


def test_every_source_folder_is_packaged():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    assert sorted(listed) == sorted(".".join(["kvferry", *folder.parts]) for folder in folders)


def test_the_checkout_does_not_shadow_the_kernels_package_of_transformers():
    code = "import importlib.util; print(importlib.util.find_spec('kernels').origin)"
    assert "site-packages" in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)


def test_the_bookkeeping_needs_neither_torch_nor_ray():
    code = (
        "import sys, kvferry.engine.cache.manager, kvferry.engine.scheduler; print({'torch', 'ray'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
