"""Starts the self-test's child, and finds out how it ended. This side needs no torch."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from typing import IO, NamedTuple

from kvferry.kernels.children import Child
from kvferry.kernels.registry import Candidate, Gpu, Needs

START, OPEN = "start", "open"  # the stages before the first check
START_SECONDS = 300  # to import torch, perhaps from a network disk
EXIT_SECONDS = 10
REASON_LENGTH = 400


class SelfTest(NamedTuple):
    candidate: Candidate
    needs: Needs
    checks: tuple[str, ...]
    gpu: Gpu | None = None
    gpu_index: int = 0
    options: tuple[str, ...] = ()


class Failure(NamedTuple):
    stage: str  # a check's name, START or OPEN
    what: str

    def __str__(self) -> str:
        return f"{'loading it' if self.stage in (START, OPEN) else self.stage} {self.what}"


def first_failure(test: SelfTest) -> Failure | None:
    """The child stops there: after a CUDA error, nothing else in a process can be trusted."""
    with tempfile.TemporaryFile() as output:
        env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        child = Child(f"{__package__}.child", stdout=output, stderr=output, env=env)
        try:
            return _follow(test, child, output)
        finally:
            child.stop()


def one_line(text: str) -> str:
    line = " ".join(text.split()).rstrip(".")
    half = REASON_LENGTH // 2  # compilers put the cause last, and libraries first
    return line if len(line) <= REASON_LENGTH else f"{line[:half]} [...] {line[-half:]}"


def ending(status: int, output: str) -> str:
    """How a process died, and its last words."""
    how = f"killed the process ({signal.strsignal(-status)})" if status < 0 else f"ended the process (status {status})"
    last = output.strip().splitlines()[-1:]
    return ": ".join([how, *map(one_line, last)])


def _follow(test: SelfTest, child: Child, output: IO[bytes]) -> Failure | None:
    stage, connection = START, child.connection
    try:
        connection.send_bytes(pickle.dumps(test))
        for stage in (START, OPEN, *test.checks):
            seconds = START_SECONDS if stage == START else test.candidate.patience
            if not connection.poll(seconds):
                return Failure(stage, f"hung for {seconds:g} s")
            if complaint := connection.recv():
                return Failure(stage, one_line(complaint))
    except (EOFError, ConnectionError):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.process.wait(EXIT_SECONDS)
        output.seek(0)
        return Failure(stage, ending(child.process.returncode or 0, output.read().decode(errors="replace")))
    return None
