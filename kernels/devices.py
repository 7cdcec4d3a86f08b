"""Finds a device, and opens the back end that is chosen for it."""

import contextlib
import pkgutil
from typing import NamedTuple

import torch

from kvferry.kernels import nvml
from kvferry.kernels.collective import ALONE, Rendezvous
from kvferry.kernels.contract import Backend
from kvferry.kernels.host import usable_cores, usable_memory
from kvferry.kernels.neuron.cores import CORE_MEMORY, visible_cores
from kvferry.kernels.reference.backend import ReferenceBackend
from kvferry.kernels.registry import XLA_CPU, Candidate, Gpu, Needs
from kvferry.kernels.selection import choose

ANY_MODEL = Needs()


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
    candidate, options = choose(device, name, needs, gpu, group.gpu)
    return open_candidate(candidate, Placement(threads, group, options))


def open_candidate(candidate: Candidate, placement: Placement) -> Backend:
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
    properties, driver = torch.cuda.get_device_properties(index), ""
    with contextlib.suppress(nvml.NoDriver, IndexError):
        driver = nvml.list_gpus()[0].driver
    return Gpu(properties.name, (properties.major, properties.minor), properties.total_memory, driver)


def require_gpus(count: int) -> None:
    if (found := torch.cuda.device_count()) < count:
        build = "" if torch.version.cuda else " This build of torch has no CUDA support."
        raise DeviceMissing(
            f"device 'cuda' needs {count} GPU(s), but {found} are visible.{build} "
            "Set device to cpu, lower tensor_parallel_size, or run where there are GPUs."
        )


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
