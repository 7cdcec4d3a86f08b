"""The graph, with engines that are slow enough to be caught in mid-stream, and that certain prompts break."""

import os
import signal
import threading
import time
from pathlib import Path

from kvferry.cluster.config import AppSettings
from kvferry.cluster.replica.replica import Replica
from kvferry.deployments.app import build_graph
from kvferry.deployments.engine import EngineDeployment
from kvferry.engine.sampling.grammars import Grammars
from kvferry.engine.scheduler import Scheduler

STEP_SECONDS = 0.015
RAISES, KILLS, HANGS_ONCE = [297] * 4, [298] * 4, [299] * 4


def raising(method):
    def faulty(self, request, *more, **options):
        if request.prompt == RAISES:
            raise RuntimeError("A bug")
        return method(self, request, *more, **options)

    return faulty


class FaultyReplica(Replica):
    def make_executor(self):
        Scheduler.add, Grammars.matchers = raising(Scheduler.add), raising(Grammars.matchers)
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
