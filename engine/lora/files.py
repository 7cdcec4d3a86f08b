"""Reads the very version of an adapter that a request names."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from kvferry.engine.adapter import Adapter
from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.source import ADAPTER_CONFIG, ModelSource
from kvferry.kernels.host import cache_folder, save_to_cache

COPY_BYTES = 4 << 30  # of all the copies on a node. The least recently read go first


def read_weights(adapter: Adapter) -> bytes:
    """The contents of its file, from this node's copy or from where it was loaded."""
    copy = cache_folder() / "adapters" / adapter.file_digest
    if contents := _if_unchanged(copy, adapter):
        with suppress(OSError):
            os.utime(copy)
        return contents
    original = ModelSource(adapter.path, adapter.revision, ADAPTER_CONFIG).file(adapter.file)
    if not (original and (contents := _if_unchanged(original, adapter))):
        raise ConfigError(
            f"{adapter.file} in '{adapter.path}' has changed or gone since it was loaded. Load the adapter again, "
            "from a folder that every node has or from a Hugging Face name."
        )
    if adapter.keep_copy:
        save_to_cache(copy, contents)
        _prune(copy.parent)
    return contents


def _if_unchanged(path: Path, adapter: Adapter) -> bytes | None:
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    return contents if hashlib.sha256(contents).hexdigest() == adapter.file_digest else None


def _prune(folder: Path) -> None:
    with suppress(OSError):  # another process may be pruning too
        size = 0
        for path in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True):
            if size > COPY_BYTES:
                path.unlink()
            else:
                size += path.stat().st_size
