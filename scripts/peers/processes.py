"""Runs the engines as child processes, and leaves none behind."""

import contextlib
import http.client
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from pathlib import Path

from kvferry.deployments.bench.report import Figures
from kvferry.deployments.bench.workloads import BenchError, Workload
from kvferry.engine.ports import free_port
from peers.builds import CACHE, Command

HOST = "127.0.0.1"
KVFERRY = Path(sys.executable).with_name("kvferry")

_START_LIMIT_S = 600  # a first start compiles kernels
_STOP_LIMIT_S = 60


def output_of(command: Command, env: Mapping[str, str] | None = None) -> str:
    """What the command prints. If it fails, the error holds the end of its stderr."""
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchError(f"`{shlex.join(map(str, command))}` exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def workload_flags(workloads: list[Workload]) -> list[str]:
    rates = [f"--request-rate={each.rate}" for each in workloads if each.rate]
    return [*rates, "--workloads", *(each.name for each in workloads)]


def bench_round(workloads: list[Workload], *flags: str) -> dict[str, Figures]:
    """One round of `kvferry bench`."""
    printed = output_of([KVFERRY, "bench", "--json", "--rounds", "1", *flags, *workload_flags(workloads)])
    figures: dict[str, Figures] = json.loads(printed)["workloads"]
    return figures


@contextlib.contextmanager
def serving(command: Command) -> Iterator[str]:
    """Run a server that takes `--host` and `--port`, and give its URL once `/health` answers 200."""
    port = free_port()
    log_path = CACHE / f"{Path(command[0]).name}.log"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("w") as log:
        # In a group of its own, Ctrl-C reaches it once, from `_stop`, and not from the terminal as well.
        server = subprocess.Popen(
            [*command, "--host", HOST, "--port", str(port)], stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + _START_LIMIT_S
        while not _is_healthy(port):
            if server.poll() is not None:
                raise BenchError(f"{command[0]} exited with {server.returncode} as it started. See {log_path}.")
            if time.monotonic() > deadline:
                raise BenchError(f"{command[0]} was not healthy after {_START_LIMIT_S} s. See {log_path}.")
            time.sleep(0.25)
        yield f"http://{HOST}:{port}"
    finally:
        _stop(server)


def _is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False


def _stop(server: subprocess.Popen[bytes]) -> None:
    server.send_signal(signal.SIGINT)
    try:
        server.wait(_STOP_LIMIT_S)
    except subprocess.TimeoutExpired:
        print(f"The server ignored SIGINT for {_STOP_LIMIT_S} s, so it is killed.", file=sys.stderr)
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
