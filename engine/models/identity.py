"""A name for a model's KV: two replicas with the same identity may use each other's blocks."""

import contextlib
import hashlib
from pathlib import Path

from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.models.exports import export_files
from kvferry.kernels.host import cache_folder


def model_identity(blueprint: Blueprint) -> bytes:
    """Covers the weights, the config and any quantization. Not the dtype or the device: importing converts those."""
    source, settings = blueprint.source, blueprint.settings
    if settings.load_format == "dummy":
        weights = [f"dummy {settings.seed or 0}"]
    elif source.is_folder:
        weights = [_digest(path) for path in (export_files(source) if source.export else source.weight_files())]
    else:
        weights = [f"commit {source.revision}"]
    if settings.quantization:  # OpenVINO has one scale for each output
        weights.append(f"weights in {settings.quantization}{'' if blueprint.device == 'openvino' else ', in groups'}")
    weights += ["KV in u8"] if settings.kv_cache_dtype == "u8" else []
    return hashlib.sha256(repr((blueprint.spec, weights)).encode()).digest()


def _digest(path: Path) -> str:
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
