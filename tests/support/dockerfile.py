"""Follows the Dockerfile without Docker: a stage is a folder, and its `python` is a virtual environment's."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from support.servers import ROOT


def stages():
    """Each one's instructions, by its name."""
    text = re.sub(r"^#.*\n", "", (ROOT / "Dockerfile").read_text(), flags=re.M).replace("\\\n", "")
    parts = re.findall(r"^FROM \S+ AS (\w+)\n((?:(?!FROM).*\n)*)", text, re.M)
    return {name: [tuple(line.split(" ", 1)) for line in body.splitlines() if line] for name, body in parts}


def copy_context(target):
    """What .dockerignore lets through. It ignores everything, and then names exceptions."""
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, target)


def run_stage(name, folder, env, **build_args):
    """Earlier stages must have run in the same `folder`."""
    here, env = folder / name, dict(env)
    for instruction, argument in stages()[name]:
        if instruction == "ARG":
            key, default = argument.split("=", 1)
            env[key] = build_args.get(key, default)
        elif instruction == "WORKDIR":
            here = folder / name / Path(argument).relative_to(os.sep)
            here.mkdir(parents=True)
        elif (instruction, argument) == ("COPY", ". ."):
            copy_context(here)
        elif instruction == "COPY":
            stage, source = re.fullmatch(r"--from=(\w+) /(\S+) \.", argument).groups()
            shutil.copytree(folder / stage / source, here, dirs_exist_ok=True)
        elif instruction == "RUN":
            done = subprocess.run(["sh", "-c", argument], cwd=here, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[-4000:]
        else:
            assert instruction in ("USER", "CMD"), f"{instruction} is not followed"
