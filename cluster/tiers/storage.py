"""One node's store of evicted units: host memory in front of a disk folder, each within its budget."""

import contextlib
import logging
import os
import re
import shutil
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path

from kvferry.engine.cache.pool import Name

FOLDER_VERSION = "v1"
FILE_NAME = re.compile(r"([0-9a-f]{64})-(\d+)\.kvu")
DISK_RESERVE = 64 << 20  # of free space, left for everything else on the disk

logger = logging.getLogger(__name__)


class HostTier:
    def __init__(self, budget: int) -> None:
        self.budget, self.size = budget, 0
        self.units: OrderedDict[Name, bytes] = OrderedDict()  # the least recently used first

    def get(self, name: Name) -> bytes | None:
        if name in self.units:
            self.units.move_to_end(name)
        return self.units.get(name)

    def put(self, name: Name, unit: bytes) -> list[Name]:
        """Returns what was evicted."""
        self.discard(name)
        if len(unit) > self.budget:  # such as a large recurrent state, which must not push everything else out
            return []
        self.units[name] = unit
        self.size += len(unit)
        evicted = []
        while self.size > self.budget:
            evicted.append(next(iter(self.units)))
            self.discard(evicted[-1])
        return evicted

    def discard(self, name: Name) -> None:
        self.size -= len(self.units.pop(name, b""))


class DiskTier:
    """A file for each unit, `v1/<model identity>/<key>-<layer group>.kvu`. Its mtime is its last use."""

    def __init__(self, root: Path, model: bytes, budget: int) -> None:
        self.folder, self.budget = root / FOLDER_VERSION / model.hex(), budget
        self.sizes: OrderedDict[Name, int] = OrderedDict()
        self._failing = False
        found = []
        try:
            self._make_folder()
            for entry in os.scandir(self.folder):
                if match := FILE_NAME.fullmatch(entry.name):
                    name, status = (int(match[2]), bytes.fromhex(match[1])), entry.stat()
                    found.append((status.st_mtime_ns, name, status.st_size))
                elif entry.name.endswith(".partial"):
                    os.unlink(entry.path)
        except OSError as error:
            self._complain(error)
        self.sizes.update((name, size) for _, name, size in sorted(found))
        self.size = sum(self.sizes.values())
        self._make_room(0)
        self._stamp: tuple[int, int] | None = None  # of the folder, when it last had all our files

    def forget_missing(self, surely: bool = False) -> list[Name]:
        """Forget the units whose files have gone, and return them. It looks if someone else has changed the folder."""
        stamp = self._folder_stamp()
        if stamp == self._stamp and not surely:
            return []
        try:
            present = set(os.listdir(self.folder))
        except OSError:
            present = set()
        missing = [name for name in self.sizes if _file_name(name) not in present]
        self.size -= sum(map(self.sizes.pop, missing))
        self._stamp = stamp
        if missing:
            logger.warning("%d units have gone from %s. Each counts as a miss.", len(missing), self.folder)
        return missing

    @contextlib.contextmanager
    def own_changes(self) -> Iterator[None]:
        """What is written or deleted inside gives `forget_missing` no reason to look."""
        is_known = self._folder_stamp() == self._stamp
        yield
        if is_known:
            self._stamp = self._folder_stamp()

    def get(self, name: Name) -> bytes | None:
        if name not in self.sizes:
            return None
        try:
            unit = self._path(name).read_bytes()
        except OSError as error:
            logger.warning("A block of the disk tier can't be read, so it counts as a miss: %s", error)
            self.discard(name)
            return None
        self.touch(name)
        return unit

    def touch(self, name: Name) -> None:
        if name in self.sizes:
            self.sizes.move_to_end(name)
            with contextlib.suppress(OSError):
                os.utime(self._path(name))

    def put(self, name: Name, unit: bytes) -> list[Name]:
        """Returns what was evicted. A full disk costs only the cache."""
        if name in self.sizes or len(unit) > self.budget:
            return []
        evicted = self._make_room(len(unit))
        partial = self._path(name).with_suffix(f".{os.getpid()}.partial")
        try:
            self._make_folder()  # again: deleting it is how people clear a cache
            if shutil.disk_usage(self.folder).free < len(unit) + DISK_RESERVE:
                raise OSError(f"the disk has under {DISK_RESERVE >> 20}MiB free")
            partial.write_bytes(unit)
            partial.replace(self._path(name))
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            self._complain(error)
        else:
            self.sizes[name], self.size, self._failing = len(unit), self.size + len(unit), False
        return evicted

    def discard(self, name: Name) -> None:
        self.size -= self.sizes.pop(name, 0)
        with contextlib.suppress(OSError):
            self._path(name).unlink()

    def _make_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # KV gives prompts away

    def _make_room(self, needed: int) -> list[Name]:
        evicted = []
        while self.size + needed > self.budget:
            evicted.append(next(iter(self.sizes)))
            self.discard(evicted[-1])
        return evicted

    def _path(self, name: Name) -> Path:
        return self.folder / _file_name(name)

    def _folder_stamp(self) -> tuple[int, int]:
        try:
            status = self.folder.stat()
        except OSError:
            return 0, 0
        return status.st_ino, status.st_mtime_ns

    def _complain(self, error: OSError) -> None:
        if not self._failing:
            logger.warning(
                "The disk tier can't write to %s (%s). Blocks are not kept there until it can.", self.folder, error
            )
        self._failing = True


def _file_name(name: Name) -> str:
    return f"{name[1].hex()}-{name[0]}.kvu"


class Tiers:
    """A unit goes to the disk as it arrives, not when memory evicts it, so that a crash or restart loses none."""

    def __init__(self, host: HostTier, disk: DiskTier | None) -> None:
        self.host, self.disk = host, disk
        self._changed: set[Name] = set()

    def sizes(self) -> dict[str, int]:
        return {"host_bytes": self.host.size, "disk_bytes": self.disk.size if self.disk else 0}

    def names(self) -> set[Name]:
        return {*self.host.units, *(self.disk.sizes if self.disk else ())}

    def put(self, units: Iterable[tuple[Name, bytes]]) -> None:
        with self.disk.own_changes() if self.disk else contextlib.nullcontext():
            for name, unit in units:
                self._changed.update([name], self.host.put(name, unit), self.disk.put(name, unit) if self.disk else ())

    def check_disk(self, surely: bool = False) -> None:
        if self.disk:
            self._changed.update(self.disk.forget_missing(surely))

    def get(self, names: list[Name]) -> list[bytes]:
        """All the units, or none."""
        units = []
        # The end first, so that the beginning is evicted last: a prefix is useless without it.
        for name in reversed(names):
            unit, was_on_disk = self.host.get(name), self.disk and name in self.disk.sizes
            if unit is not None and self.disk:
                self.disk.touch(name)
            elif self.disk and (unit := self.disk.get(name)) is not None:
                self._changed.update(self.host.put(name, unit))
            if unit is None:
                self._changed.add(name)
                if was_on_disk:  # files seldom go alone
                    self.check_disk(surely=True)
                return []
            units.append(unit)
        return units[::-1]

    def discard(self, name: Name) -> None:
        self.host.discard(name)
        if self.disk:
            self.disk.discard(name)
        self._changed.add(name)

    def take_changes(self) -> tuple[list[Name], list[Name]]:
        """What has come and what has gone since the last call."""
        changed, self._changed = self._changed, set()
        here = {name for name in changed if name in self.host.units or (self.disk and name in self.disk.sizes)}
        return list(here), list(changed - here)
