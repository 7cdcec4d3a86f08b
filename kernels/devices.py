"""Finds a device, and opens the back end that is chosen for it."""

import logging
import os
import pkgutil
import re
from typing import NamedTuple

import torch

from kvferry.kernels import driver
from kvferry.kernels.collective import ALONE, Rendezvous
from kvferry.kernels.compile_caches import compile_cache_variables
from kvferry.kernels.contract import Backend
from kvferry.kernels.host import usable_cores, usable_memory
from kvferry.kernels.neuron.cores import CORE_MEMORY, instance_family, ranks_problem, visible_cores
from kvferry.kernels.reference.backend import ReferenceBackend
from kvferry.kernels.registry import XLA_CPU, Candidate, Gpu, Needs, dotted
from kvferry.kernels.selection import choose
from kvferry.kernels.selftest.process import one_line

ANY_MODEL = Needs()

logger = logging.getLogger(__name__)


class DeviceMissing(RuntimeError):
    """The settings ask for hardware that isn't here."""


class Placement(NamedTuple):
    """What a back end's opener is given."""

    threads: int | None = None
    group: Rendezvous = ALONE
    options: tuple[str, ...] = ()
    strict: bool = False  # an option that fails is an error, as in its self-test, and isn't just left off


def open_backend(
    device: str, name: str = "auto", threads: int | None = None, group: Rendezvous = ALONE, needs: Needs = ANY_MODEL
) -> Backend:
    """The best back end that passes its self-test at this shape. Raises `NoBackend` or `DeviceMissing`."""
    gpu = describe_gpu(group.gpu) if device == "cuda" else None
    if uses_neuron_cores(device, name):
        require_neuron_cores(group.gpu + 1)
        if problem := ranks_problem(group.size, instance_family()):  # only a rank knows its chip
            raise DeviceMissing(problem)
    candidate, options = choose(device, name, needs, gpu, group.gpu)
    return open_candidate(candidate, Placement(threads, group, options))


def open_candidate(candidate: Candidate, placement: Placement) -> Backend:
    if candidate.device == "cuda":
        os.environ.update(compile_cache_variables())  # some libraries read them as they are imported
    backend: Backend = pkgutil.resolve_name(candidate.opener)(placement)
    backend.name = candidate.name
    return backend


def open_fast_path(placement: Placement) -> Backend:
    from kvferry.kernels.cpu.backend import CpuBackend  # loads LLVM

    return CpuBackend(_threads(placement), group=placement.group)


def open_reference(placement: Placement) -> Backend:
    if placement.threads or placement.group.size > 1:
        torch.set_num_threads(_threads(placement))
    return ReferenceBackend("cpu", placement.group)


def describe_gpu(index: int) -> Gpu:
    require_gpus(index + 1)
    card = torch.cuda.get_device_properties(index)
    return Gpu(card.name, (card.major, card.minor), card.total_memory, driver.driver_version() or "")


def require_gpus(count: int) -> None:
    """Raises `DeviceMissing` unless there are this many GPUs, and torch can use the last of them."""
    if not count:
        return
    found = torch.cuda.device_count()
    if problem := gpu_problem(count - 1 if found >= count else 0):
        raise DeviceMissing(f"device 'cuda' can't use the GPU: {problem}. Or set device to cpu.")
    if found < count:
        build = "" if torch.version.cuda else " This build of torch has no CUDA support."
        raise DeviceMissing(
            f"device 'cuda' needs {count} GPU(s), but {found} are visible.{build} "
            "Set device to cpu, lower tensor_parallel_size, or run where there are GPUs."
        )


def cuda_is_usable() -> bool:
    """Whether `device: auto` can take a GPU. It warns of one that is present but can't be used."""
    if problem := gpu_problem():
        warn_of_unusable_gpu(problem)
        return False
    return torch.cuda.is_available()


def warn_of_unusable_gpu(problem: str) -> None:
    logger.warning("device 'auto' is leaving the GPU unused: %s. To do without it, set device to cpu.", problem)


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
        if driver.driver_is_too_old(version, cuda):
            return f"{need}, and this host has {version}. Update the driver, or install torch for an older CUDA"
    return f"CUDA can't start ({one_line(str(error))}). Check nvidia-smi and CUDA_VISIBLE_DEVICES"


def uses_neuron_cores(device: str, name: str) -> bool:
    return device == "neuron" and name != XLA_CPU


def require_neuron_cores(count: int) -> None:
    try:
        found = len(visible_cores())
    except ValueError as error:
        raise DeviceMissing(str(error)) from None
    if found < count:
        raise DeviceMissing(
            f"device 'neuron' needs {count} NeuronCore(s), but {found} are visible. Run on an inf2 or trn instance "
            f"with the Neuron driver, lower tensor_parallel_size, or set attention_backend to {XLA_CPU} to test "
            "on XLA's CPU device."
        )


def device_memory(device: str, name: str, group: Rendezvous) -> int:
    """What one rank may count on."""
    if uses_neuron_cores(device, name):
        return CORE_MEMORY
    return describe_gpu(group.gpu).memory if device == "cuda" else usable_memory() // group.local_size


def _threads(placement: Placement) -> int:
    return placement.threads or max(1, usable_cores() // placement.group.local_size)
