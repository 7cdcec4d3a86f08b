"""The machine that the figures belong to."""

import os
import platform
from pathlib import Path

_VECTOR_FLAGS = {"avx2": "AVX2", "avx512f": "AVX-512", "amx_bf16": "AMX", "asimd": "NEON", "sve": "SVE"}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_hardware() -> str:
    """For example: `2 cores of AMD EPYC (AVX2), 24 GiB, Linux x86_64`."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    cpu = fields.get("model name") or platform.processor() or "an unknown CPU"
    if vectors := [name for flag, name in _VECTOR_FLAGS.items() if flag in flags]:
        cpu += f" ({', '.join(vectors)})"
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{usable_cores()} cores of {cpu}, {memory_gib:.0f} GiB, {platform.system()} {platform.machine()}"
