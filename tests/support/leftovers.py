"""What a launcher could leave behind."""

import contextlib
from pathlib import Path

import psutil

from trials.client import wait_for


class Leftovers:
    """Make it while the server runs."""

    def __init__(self, process):
        self._processes = process.family()
        (raylet,) = (each for each in self._processes if name_of(each) == "raylet")
        self.folder = Path(raylet.environ()["HOME"])
        assert self.folder.name.startswith("kvferry-") and self.folder.exists()

    def wait_until_gone(self):
        wait_for(lambda: not any(map(name_of, self._processes)), "every process to end", 20)
        wait_for(lambda: not self.folder.exists(), "the folder to be deleted", 20)


def name_of(process):
    """None if it has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name() if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else None
