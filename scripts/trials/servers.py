"""Starts `kvferry serve` on settings made on the spot."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import yaml

from kvferry.deployments.serve_file import IMPORT_PATH
from peers.processes import KVFERRY, serving
from trials.client import Client


@contextlib.contextmanager
def served(grpc_port: int = 0, **args: Any) -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.yaml")
        config.write_text(yaml.safe_dump({"applications": [{"import_path": IMPORT_PATH, "args": args}]}))
        with serving([KVFERRY, "serve", config, "--grpc-port", str(grpc_port)]) as url:
            yield Client(url)


def titled(prefix: str, under: psutil.Process) -> list[int]:
    """By how their command starts. Only among that process's descendants: other servers on the machine are not ours."""
    found = []
    for process in under.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(prefix):
                found.append(process.pid)
    return found


def replica_pids(deployment: str, under: psutil.Process) -> list[int]:
    return titled(f"ray::ServeReplica:llm:{deployment}", under)


def watchdog_of(process: psutil.Process) -> psutil.Process:
    return next(child for child in process.children() if any(word.endswith("watchdog.py") for word in child.cmdline()))
