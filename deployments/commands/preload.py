"""Work that the launcher can do for the engine replicas while Serve and their processes are still starting."""

import contextlib
import os
import threading
from collections.abc import Sequence

import psutil

from kvferry.cluster.manager_actor import ManagerActor
from kvferry.cluster.replica.replica import ReplicaSpec
from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.source import ModelSource
from kvferry.engine.loading.weight_files import weight_files


def preload(specs: Sequence[ReplicaSpec]) -> None:
    """Start the cache manager, and fetch the weights. A replica does either itself if this hasn't."""
    specs[0].manager.connect().call(ManagerActor.forget, [])
    stored = {spec.resolved.source for spec in specs if spec.resolved.settings.load_format != "dummy"}
    for source in stored:
        if not source.export:
            threading.Thread(target=_read_ahead, args=[source], daemon=True).start()


def _read_ahead(source: ModelSource) -> None:
    """Download them, and have Linux read as many as fit easily in its page cache."""
    room = psutil.virtual_memory().available // 4
    with contextlib.suppress(ConfigError, OSError):  # the replica meets the same error, and reports it
        for path in weight_files(source):
            if (room := room - path.stat().st_size) >= 0:
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
