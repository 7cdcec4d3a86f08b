"""The graph, with engines that are slow enough to be caught in mid-stream, and that certain prompts kill or hang."""

import os
import signal
import threading
import time
from pathlib import Path

from kvferry.cluster.config import AppSettings
from kvferry.cluster.replica import Replica
from kvferry.deployments.app import build_graph
from kvferry.deployments.engine import EngineDeployment

STEP_SECONDS = 0.015
KILLS, HANGS_ONCE = [298] * 4, [299] * 4


class FaultyReplica(Replica):
    def make_executor(self):
        executor = super().make_executor()
        run, hung = executor.run, Path(os.environ["HOME"], "hung")

        def faulty_run(plan):
            prompts = [chunk.token_ids for chunk in plan.chunks]
            if KILLS in prompts:
                os.kill(os.getpid(), signal.SIGKILL)
            if HANGS_ONCE in prompts and not hung.exists():
                hung.touch()
                threading.Event().wait()
            time.sleep(STEP_SECONDS)
            return run(plan)

        executor.run = faulty_run
        return executor


class FaultyEngine(EngineDeployment):
    replica_class = FaultyReplica


def build(args):
    return build_graph(AppSettings.parse(args), FaultyEngine)
