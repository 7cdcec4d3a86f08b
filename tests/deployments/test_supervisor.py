"""The launcher's processes, around a server that starts an orphan, and a process without which it exits."""

import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from support.leftovers import name_of
from support.servers import Process
from trials.client import wait_for

PROGRAM = """
import os, subprocess, sys, threading, time
from kvferry.deployments.commands.supervisor import supervise

def serve(folder):
    (folder / "file").touch()
    orphan = subprocess.check_output("sleep 100 >/dev/null & echo $!", shell=True, text=True, process_group=0)
    ray = subprocess.Popen(["sleep", "100"])
    threading.Thread(target=lambda: os._exit(ray.wait()), daemon=True).start()
    try:
        print("serving", os.getpid(), orphan.strip(), folder, flush=True)
        time.sleep(100)
    except KeyboardInterrupt:
        print("stopping", flush=True)
        time.sleep(float(sys.argv[1]))
    return 7

sys.exit(supervise(serve))
"""


@pytest.mark.parametrize(
    ("target", "signals", "status"),
    [
        ("group", [signal.SIGINT], 7),  # as a terminal sends it
        ("launcher", [signal.SIGTERM], 7),
        ("launcher", [signal.SIGHUP], 7),
        ("launcher", [signal.SIGTERM, signal.SIGTERM], 143),
        ("group", [signal.SIGINT, signal.SIGINT], 130),
        ("launcher", [signal.SIGKILL], -9),
        ("group", [signal.SIGKILL], -9),
        ("server", [signal.SIGKILL], 137),
    ],
)
def test_nothing_is_left_however_it_ends(target, signals, status):
    with Process([sys.executable, "-c", PROGRAM, "0.1" if len(signals) == 1 else "100"]) as process:
        found = process.wait_for(lambda: re.search(r"serving (\d+) (\d+) (\S+)\n", process.log()), "the server")
        server, orphan, folder = psutil.Process(int(found[1])), psutil.Process(int(found[2])), Path(found[3])
        pid = {"launcher": process.popen.pid, "group": -process.popen.pid, "server": server.pid}[target]
        os.kill(pid, signals[0])
        for second in signals[1:]:
            process.wait_for(lambda: "stopping" in process.log(), "the first signal to arrive")
            os.kill(pid, second)
        assert process.popen.wait(30) == status
        wait_for(lambda: not (name_of(server) or name_of(orphan) or folder.exists()), "all to be gone", 30)
