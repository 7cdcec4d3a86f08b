"""Run as a program: `kvferry`, with slow engines. The pool `gpu` starts only once the file that GATE names exists."""

import os
import sys
from pathlib import Path
from unittest import mock

from kvferry.deployments import cli
from kvferry.deployments.commands import launcher
from trials.client import wait_for


def serve_gated(*arguments, serve=launcher._serve):
    """The launcher has set Ray's environment by now, so Ray may be imported."""
    from kvferry.deployments import app
    from support.faulty import FaultyEngine, FaultyReplica

    class GatedReplica(FaultyReplica):
        def make_executor(self):
            wait_for(lambda: self.spec.pool != "gpu" or Path(os.environ["GATE"]).exists(), "the gate to open")
            return super().make_executor()

    class GatedEngine(FaultyEngine):
        replica_class = GatedReplica

    with mock.patch.object(app.build_graph, "__defaults__", (GatedEngine,)):
        return serve(*arguments)


if __name__ == "__main__":
    with mock.patch.object(launcher, "_serve", serve_gated):
        sys.exit(cli.main())
