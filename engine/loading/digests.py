"""The SHA-256 of a large file."""

import contextlib
import hashlib
from pathlib import Path

from kvferry.kernels.host import cache_folder


def file_digest(path: Path) -> str:
    """Of the whole file, since a fine-tune may change only a few rows. Remembered until the file changes."""
    status = path.stat()
    version = (str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = cache_folder() / "digests" / hashlib.sha256(repr(version).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        if len(known := note.read_text()) == 64:
            return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest
