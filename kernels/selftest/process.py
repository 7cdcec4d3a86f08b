"""Runs a self-test in a child process, and finds out how it ended. Only the child imports torch."""

import contextlib
import faulthandler
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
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
        child = Child(_main, stdout=output, stderr=output, env=env)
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
        connection.send(test)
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


def _stages(test: SelfTest) -> Iterator[None]:
    import torch

    from kvferry.kernels.collective import Rendezvous
    from kvferry.kernels.conformance import ALL_CHECKS, FEATURE_CHECKS, Case, Trial
    from kvferry.kernels.contract import Placement

    torch.set_num_threads(1)
    yield
    backend = test.candidate.open(Placement(2, Rendezvous(gpu=test.gpu_index), test.options, strict=True))
    trials = [Trial(backend, Case.of(needs)) for needs in test.needs.each_shape]
    yield
    for check in test.checks:
        # A back end's own check is named "module:function".
        run = pkgutil.resolve_name(check) if ":" in check else (ALL_CHECKS | FEATURE_CHECKS)[check]
        for trial in trials:
            run(trial)
        yield


def _main(connection: Connection) -> None:
    """The child. After each stage it sends an empty text, or a complaint and no more."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort here is an answer, not a crash to look into
    test: SelfTest = connection.recv()
    try:
        for _ in _stages(test):
            connection.send("")
            # If the parent is killed while a kernel hangs, nobody else would end this process.
            faulthandler.dump_traceback_later(test.candidate.patience + START_SECONDS, exit=True)
    except Exception as error:
        wrong = type(error).__name__ == "WrongNumbers"
        connection.send(f"gave wrong numbers: {error}" if wrong else f"raised {type(error).__name__}: {error}")
