import ast
import operator
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from itertools import takewhile
from pathlib import Path

import pytest

from kvferry.kernels.platforms import PLATFORMS
from kvferry.kernels.registry import BUILT_IN

ROOT = Path(__file__).parents[1]
LAYERS = ["deployments", "cluster", "engine", "kernels"]


def sources(folder):
    return list((ROOT / folder).rglob("*.py"))


def imports(folder):
    for path in sources(folder):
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


def test_no_folder_or_file_imports_one_that_imports_it():
    """At every depth: among a folder's children, with each subfolder taken as one."""
    modules = {("kvferry", *path.relative_to(ROOT).with_suffix("").parts) for each in LAYERS for path in sources(each)}
    known = {module[:depth] for module in modules for depth in range(1, len(module) + 1)}
    graph = defaultdict(set)
    for path, name in (found for layer in LAYERS for found in imports(layer)):
        own, other = ("kvferry", *path.relative_to(ROOT).with_suffix("").parts), tuple(name.split("."))
        depth = 1 + len(list(takewhile(bool, map(operator.eq, own, other))))
        if depth > 1 and other[:depth] in known and own[-1] != "__init__":
            graph[".".join(own[:depth])].add(".".join(other[:depth]))
    assert "kvferry.deployments.gateway" in graph["kvferry.deployments.protocols"]
    TopologicalSorter(graph).prepare()  # it raises on a cycle


def test_a_protocol_is_known_only_to_the_ingress_and_the_batch_command():
    users = {
        (path.relative_to(ROOT / "deployments").as_posix(), found[1])
        for path, name in imports("deployments")
        if (found := re.match(r"kvferry\.deployments\.protocols\.(openai|responses|anthropic|grpc)\b", name))
        if path.parent.name != found[1]
    }
    ingress = {("ingress.py", protocol) for protocol in ("openai", "responses", "anthropic", "grpc")}
    assert users == ingress | {("commands/batch.py", "openai")}


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_only_kernels_test_a_devices_name(layer):
    names = {*PLATFORMS, "xla", *(each.name for each in BUILT_IN)}
    for path in sources(layer):
        tests = [
            node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare | ast.match_case)
        ]
        found = {each.value for test in tests for each in ast.walk(test) if isinstance(each, ast.Constant)}
        assert found & names == set(), path


def test_the_checkout_does_not_shadow_the_kernels_package_of_transformers():
    code = "import importlib.util; print(importlib.util.find_spec('kernels').origin)"
    assert "site-packages" in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)


def test_the_bookkeeping_needs_neither_torch_nor_ray():
    code = (
        "import sys, kvferry.engine.cache.manager, kvferry.engine.scheduler; print({'torch', 'ray'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
