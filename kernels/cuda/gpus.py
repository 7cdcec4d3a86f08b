"""The GPUs that torch sees, and why it can't use one."""

import re

import torch

from kvferry.kernels import driver
from kvferry.kernels.platform import DeviceMissing
from kvferry.kernels.registry import Gpu, dotted
from kvferry.kernels.selftest.process import one_line


def describe_gpu(index: int) -> Gpu:
    require_gpus(index + 1)
    card = torch.cuda.get_device_properties(index)
    return Gpu(card.name, (card.major, card.minor), card.total_memory, driver.driver_version() or "")


def require_gpus(count: int) -> None:
    """Raises `DeviceMissing` unless there are this many GPUs, and torch can use the last of them."""
    found = torch.cuda.device_count()
    if problem := gpu_problem(count - 1 if found >= count else 0):
        raise DeviceMissing(f"device 'cuda' can't use the GPU: {problem}. Or set device to cpu.")
    if found < count:
        build = "" if torch.version.cuda else " This build of torch has no CUDA support."
        raise DeviceMissing(
            f"device 'cuda' needs {count} GPU(s), but {found} are visible.{build} "
            "Set device to cpu, lower tensor_parallel_size, or run where there are GPUs."
        )


def gpu_problem(index: int = 0) -> str | None:
    """Why torch can't use a GPU that is present, with the remedy. None if it can, or if there is no GPU."""
    # torch counts GPUs through NVML, which answers even when CUDA can't start.
    if not (torch.cuda.device_count() or driver.gpu_is_present()):
        return None
    if not (torch.version.cuda or torch.version.hip):
        return "this build of torch has no CUDA support. Install one that has"
    try:
        card = torch.cuda.get_device_properties(index)
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return _start_problem(error)
    built_for = [divmod(int(number), 10) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if built_for and (card.major, card.minor) < min(built_for):
        return (
            f"this build of torch has kernels for compute capability {dotted(min(built_for))} and up, and the "
            f"{card.name} has {card.major}.{card.minor}. Install a build of torch for an older CUDA"
        )
    return None


def _start_problem(error: Exception) -> str:
    """Versions explain a failure but never predict one: NVIDIA's compatibility package lets an old driver work."""
    cuda, version = torch.version.cuda, driver.driver_version()
    needed = driver.oldest_driver(cuda)
    if cuda and needed:
        need = f"torch is built for CUDA {cuda}, which needs NVIDIA driver {needed} or newer"
        if not version:
            return f"{need}, and no driver is loaded. Install one"
        if driver.major(version) < needed:
            return f"{need}, and this host has {version}. Update the driver, or install torch for an older CUDA"
    return f"CUDA can't start ({one_line(str(error))}). Check nvidia-smi and CUDA_VISIBLE_DEVICES"


def first_gpu() -> tuple[Gpu | None, str | None, str | None]:
    """The one that torch would use or else why there is none, and the CUDA version that torch is built for."""
    cuda = torch.version.cuda
    if problem := gpu_problem():
        return None, problem, cuda
    if torch.cuda.device_count():
        return describe_gpu(0), None, cuda
    return None, "torch sees no GPU" if cuda else "this build of torch has no CUDA support", cuda
