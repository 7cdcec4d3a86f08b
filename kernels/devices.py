"""Chooses and opens a device's back end."""

import platform

import torch

from kvferry.kernels.collective import ALONE, Rendezvous
from kvferry.kernels.contract import Backend
from kvferry.kernels.host import usable_cores, usable_memory
from kvferry.kernels.reference.backend import ReferenceBackend

FAST_PATH_MACHINES = ("x86_64", "amd64", "aarch64", "arm64")


class DeviceMissing(RuntimeError):
    """The settings ask for hardware that isn't here."""


def open_backend(device: str, name: str = "auto", threads: int | None = None, group: Rendezvous = ALONE) -> Backend:
    if device == "cuda":
        require_gpus(group.gpu + 1)
        torch.cuda.set_device(group.gpu)
        return ReferenceBackend(f"cuda:{group.gpu}", group)
    if name == "reference" or (name == "auto" and platform.machine().lower() not in FAST_PATH_MACHINES):
        if threads or group.size > 1:
            torch.set_num_threads(threads or max(1, usable_cores() // group.local_size))
        return ReferenceBackend("cpu", group)
    from kvferry.kernels.cpu.backend import CpuBackend  # loads LLVM

    return CpuBackend(threads or max(1, usable_cores() // group.local_size), group=group)


def require_gpus(count: int) -> None:
    if (found := torch.cuda.device_count()) < count:
        build = "" if torch.version.cuda else " This build of torch has no CUDA support."
        raise DeviceMissing(
            f"device 'cuda' needs {count} GPU(s), but {found} are visible.{build} "
            "Set device to cpu, lower tensor_parallel_size, or run where there are GPUs."
        )


def device_memory(device: torch.device, local_ranks: int = 1) -> int:
    """What one rank may count on."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return usable_memory() // local_ranks
