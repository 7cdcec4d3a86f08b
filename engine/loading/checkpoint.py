"""Reads slices of a checkpoint's tensors without keeping the files in memory."""

import json
import os
import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.tensors import FLOATS, StoredTensors

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
REMAP_BYTES = 32 << 20
COMPARED_AT_ONCE = 1 << 20  # weights
LFS_POINTER = b"version https://git-lfs"


class WeightFile(Protocol):
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]

    def read(self, name: str, width: int, rows: range, columns: range) -> Tensor: ...


class SafetensorsFile:
    """Read with `preadv`: the safetensors library maps the file, and its pages would count as ours."""

    def __init__(self, path: Path) -> None:
        self._path = path
        size = path.stat().st_size
        try:
            with path.open("rb") as file:
                self._start = 8 + int.from_bytes(file.read(8), "little")
                self._entries = json.loads(file.read(min(self._start, size, 100 << 20) - 8))
            self._entries.pop("__metadata__", None)
            self.shapes = {name: tuple(entry["shape"]) for name, entry in self._entries.items()}
            self.dtypes = {name: entry["dtype"] for name, entry in self._entries.items()}
            needed = self._start + max((entry["data_offsets"][1] for entry in self._entries.values()), default=0)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise _damaged(path, "its header is unreadable") from None
        if size < needed:
            raise _damaged(path, f"it has {size:,} of its {needed:,} bytes")

    def read(self, name: str, width: int, rows: range, columns: range) -> Tensor:
        entry, dtype = self._entries[name], DTYPES[self.dtypes[name]]
        result = torch.empty(len(rows), len(columns), dtype=dtype)
        # Whole rows lie together in the file. Parts of rows take a read each.
        runs = result.view(torch.uint8).numpy().reshape(1 if len(columns) == width else len(rows), -1)
        with self._path.open("rb", buffering=0) as file:
            for row, run in zip(rows, runs, strict=False):
                offset = self._start + entry["data_offsets"][0] + (row * width + columns.start) * dtype.itemsize
                if os.preadv(file.fileno(), [run.data], offset) < len(run):
                    raise _damaged(self._path, f"{name} is cut short")
        return result


class PickledFile:
    """A `.bin`, opened for its weights only: none of its code runs."""

    def __init__(self, path: Path) -> None:
        self._path, self._mappable = path, zipfile.is_zipfile(path)  # the oldest format is read whole
        self._open()
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        names = {dtype: name for name, dtype in DTYPES.items()}
        self.dtypes = {name: names.get(tensor.dtype, str(tensor.dtype)) for name, tensor in self._tensors.items()}

    def read(self, name: str, width: int, rows: range, columns: range) -> Tensor:
        if self._mappable and self._touched > REMAP_BYTES:  # a new mapping lets go of the pages read so far
            self._open()
        part = self._tensors[name].reshape(-1, width)[rows.start : rows.stop]
        self._touched += part.nbytes
        return part[:, columns.start : columns.stop].clone()

    def _open(self) -> None:
        try:
            loaded = torch.load(self._path, map_location="cpu", weights_only=True, mmap=self._mappable)
            self._tensors = {name: value for name, value in loaded.items() if isinstance(value, Tensor)}
        except pickle.UnpicklingError:
            raise ConfigError(
                f"{self._path} is damaged, or holds code besides weights, which kvferry never runs. "
                "Download it again, or use the model's safetensors files."
            ) from None
        except (RuntimeError, OSError, EOFError, AttributeError, IndexError):
            raise _damaged(self._path, "torch can't read it") from None
        self._touched = 0


class Checkpoint:
    """Its tensors go by the model's names for them, whatever prefix the files give them."""

    def __init__(self, paths: Sequence[Path], prefix: str) -> None:
        self._files: dict[str, WeightFile] = {name: file for file in map(_open, paths) for name in file.shapes}
        shapes = {name: file.shapes[name] for name, file in self._files.items()}
        self.tensors = StoredTensors(shapes, {name: file.dtypes[name] for name, file in self._files.items()}, prefix)

    def read(self, name: str, rows: range, columns: range | None = None) -> Tensor:
        """Floats. All but a tensor's last dimension count as its rows. The ranges may have steps."""
        shape = self.tensors.shape(name) or ()
        assert self.tensors.dtype(name) in FLOATS, "`Storage.fit` has checked it"
        return (
            self.read_stored(name, shape[-1], rows, columns)
            if len(shape) > 1
            else self.read_stored(name, 1, rows)[:, 0]
        )

    def read_stored(self, name: str, width: int, rows: range, columns: range | None = None) -> Tensor:
        """Of a tensor of any type, taken as [rows, width]. A type of 8 bits comes as bytes."""
        stored, columns = self.tensors.spelling(name) or name, columns or range(width)
        data = self._files[stored].read(stored, width, _unbroken(rows), _unbroken(columns))
        return (data.view(torch.uint8) if data.itemsize == 1 else data)[:: rows.step, :: columns.step]

    def are_equal(self, first: str, second: str) -> bool:
        """Whether two matrices of one shape hold the same values."""
        height, width = self.tensors.shape(first) or ()
        step = max(1, COMPARED_AT_ONCE // width)
        slices = (range(height)[start : start + step] for start in range(0, height, step))
        return all(torch.equal(self.read(first, rows).float(), self.read(second, rows).float()) for rows in slices)


def _unbroken(indices: range) -> range:
    return indices if indices.step == 1 else range(indices.start, indices[-1] + 1)


def _open(path: Path) -> WeightFile:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ConfigError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
    return SafetensorsFile(path) if path.suffix == ".safetensors" else PickledFile(path)


def _damaged(path: Path, reason: str) -> ConfigError:
    return ConfigError(f"{path} is damaged or incomplete: {reason}. Delete it and download it again.")
