"""Whether this host has an NVIDIA GPU, and which driver a CUDA release needs. It imports no torch."""

import contextlib
import os
import re
from pathlib import Path

from kvferry.kernels import nvml
from kvferry.kernels.host import read_text

ROOT = Path("/")
OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}  # by CUDA's major version, from NVIDIA's compatibility guide
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"  # PCI's numbers. A data-centre GPU is in this class too.


def oldest_driver(cuda: str | None) -> int | None:
    """The first driver release that runs this CUDA version, such as 580 for "13.0"."""
    return OLDEST_DRIVERS.get(major(cuda)) if cuda else None


def driver_version() -> str | None:
    """None if no driver is loaded. nvidia-ml-py is optional, so the kernel module is asked too."""
    with contextlib.suppress(nvml.NoDriver, IndexError):
        return nvml.list_gpus()[0].driver
    found = re.search(r"NVRM version:.*?\s(\d+\.[\d.]+)\s", read_text(ROOT / "proc/driver/nvidia/version"))
    return found[1] if found else None


def gpu_is_present() -> bool:
    """Whether there is a GPU meant for this process, be it usable or not."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    with contextlib.suppress(nvml.NoDriver):
        return bool(nvml.list_gpus())
    if driver_version():  # A container sees its host's driver and PCI bus, but only its own device files.
        return any((ROOT / "dev").glob("nvidia[0-9]*"))
    cards = (ROOT / "sys/bus/pci/devices").glob("*")
    return any(
        read_text(card / "vendor").startswith(NVIDIA_VENDOR) and read_text(card / "class").startswith(DISPLAY_CLASS)
        for card in cards
    )


def major(version: str) -> int:
    return int(version.partition(".")[0])
