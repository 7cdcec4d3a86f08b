"""Run as a program: `kvferry`, with the null device in each engine replica."""

import sys
from typing import Any
from unittest import mock

from kvferry.deployments import cli
from kvferry.deployments.commands import launcher


def _serve_on_null_device(*arguments: Any, serve: Any = launcher._serve) -> int:
    """The launcher has set Ray's environment by now, so Ray may be imported."""
    from kvferry.deployments import app
    from trials.null_device import NullEngine

    with mock.patch.object(app.build_graph, "__defaults__", (NullEngine,)):
        return int(serve(*arguments))


if __name__ == "__main__":
    with mock.patch.object(launcher, "_serve", _serve_on_null_device):
        sys.exit(cli.main())
