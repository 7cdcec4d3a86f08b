"""The cores, memory and disk that this process may use, in a container or outside one."""

import contextlib
import hashlib
import math
import os
import platform
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil

ROOT = Path("/")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvferry"
    # A config's variables pass through no shell.
    return Path(os.path.expanduser(os.path.expandvars(os.environ.get("KVFERRY_CACHE_DIR") or default)))


def save_to_cache(path: Path, contents: bytes) -> None:
    """Write the file whole or not at all. A read-only or full disk costs only the next start's time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(contents)
        os.replace(file.name, path)


@cache
def source_digest() -> str:
    """A hash of the kernels' source, for the name of whatever is cached from it."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def read_text(path: Path) -> str:
    """Empty if the file can't be read."""
    try:
        return path.read_text()
    except OSError:
        return ""


@cache
def processor() -> tuple[str, tuple[str, ...]]:
    """Its name and its features, as far as the system tells."""
    lines = (line.partition(":") for line in read_text(ROOT / "proc/cpuinfo").partition("\n\n")[0].splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    return facts.get("model name") or platform.machine(), tuple(facts.get("flags", facts.get("Features", "")).split())


def multiplies_bfloat16() -> bool:
    return "avx512_bf16" in processor()[1]  # those with AMX have this too


def usable_cores(root: Path = ROOT) -> int:
    """The cores in the affinity mask, or fewer under a CPU quota."""
    limits = _limits(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",))
    # Rounded down: a thread that overdraws the quota stalls all the others.
    return max(1, math.floor(min([len(allowed_cores()), *(quota / period for quota, period in limits)])))


def usable_memory(root: Path = ROOT) -> int:
    limits = _limits(root, "memory", ("memory.limit_in_bytes",), ("memory.max",))
    return min([psutil.virtual_memory().total, *(limit[0] for limit in limits)])


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def numa_nodes(root: Path = ROOT) -> list[set[int]]:
    """The allowed cores of each NUMA node that has some."""
    nodes = []
    for path in sorted((root / "sys/devices/system/node").glob("node*/cpulist"), key=lambda p: int(p.parent.name[4:])):
        spans = (span.partition("-") for span in read_text(path).strip().split(",") if span)
        nodes.append({core for first, _, last in spans for core in range(int(first), int(last or first) + 1)})
    return [cores for node in nodes if (cores := node & allowed_cores())]


def _limits(root: Path, controller: str, version_1: tuple[str, ...], version_2: tuple[str, ...]) -> Iterator[list[int]]:
    """The numbers in these files, for this process's cgroup and each of its parents that sets a limit."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents)):
            words = " ".join(read_text(folder / name) for name in (version_1 if controllers else version_2)).split()
            if words and all(word.isdigit() for word in words):  # "max" and -1 mean no limit
                yield [int(word) for word in words]
