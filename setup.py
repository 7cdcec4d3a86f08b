"""Lists the packages: setuptools can't discover them under the folders that pyproject.toml maps."""

from pathlib import Path

from setuptools import setup

SOURCE = ("cluster", "deployments", "engine", "kernels")

folders = {path.parent for top in SOURCE for path in Path(top).rglob("*.py")}
setup(packages=sorted(".".join(["kvferry", *folder.parts]) for folder in folders))
