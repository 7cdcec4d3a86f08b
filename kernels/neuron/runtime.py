"""Starts XLA's runtime on a NeuronCore or on the CPU. It reads its settings once, from the environment."""

import logging
import os
import threading

import torch

from kvferry.kernels.collective import Rendezvous
from kvferry.kernels.contract import Backend, Placement
from kvferry.kernels.host import cache_folder
from kvferry.kernels.neuron.cores import VISIBLE, visible_cores
from kvferry.kernels.platform import DeviceMissing

# Without the second, the compiler may compute float32 products in bfloat16.
COMPILER_FLAGS = {"--model-type": "transformer", "--auto-cast": "none"}

logger = logging.getLogger(__name__)
_starting = threading.Lock()  # the ranks on XLA's CPU device are threads


def open_neuron(placement: Placement) -> Backend:
    os.environ.update(neuron_variables(placement.group, visible_cores()))
    import torch_neuronx  # noqa: F401 - registers the compiler and the device with torch-xla

    return _open(placement, "NEURON", 0)


def open_xla_cpu(placement: Placement) -> Backend:
    group = placement.group
    if group.rank == 0:
        logger.warning("The Neuron back end is running on XLA's CPU device, not on Neuron. That is for testing.")
    with _starting:
        # The asynchronous client queues all its devices' work in one order, so ranks deadlock in their sums.
        os.environ.update(PJRT_DEVICE="CPU", PJRT_CPU_ASYNC_CLIENT="0")
        # torch-neuronx sets this. Views work differently under it, so a test in the other mode would prove little.
        os.environ.setdefault("XLA_DISABLE_FUNCTIONALIZATION", "1")
        if group.size > 1:
            os.environ.setdefault("CPU_NUM_DEVICES", str(group.size))
        return _open(placement, "CPU", group.rank)


def neuron_variables(group: Rendezvous, cores: list[int]) -> dict[str, str]:
    """One process to a core, as torchrun would set it up."""
    given = os.environ.get("NEURON_CC_FLAGS", "")
    flags = [f"{flag}={value}" for flag, value in COMPILER_FLAGS.items() if flag not in given]
    variables = {
        "PJRT_DEVICE": "NEURON",
        VISIBLE: str(cores[group.gpu]),
        "NEURON_CC_FLAGS": " ".join([*flags, given]).strip(),
        "NEURON_COMPILE_CACHE_URL": os.environ.get("NEURON_COMPILE_CACHE_URL", str(cache_folder() / "neuron")),
    }
    if group.size == 1:
        return variables
    return variables | {
        "NEURON_RT_ROOT_COMM_ID": f"{group.host}:{group.port}",
        "NEURON_PJRT_PROCESSES_NUM_DEVICES": ",".join("1" * group.size),
        "NEURON_PJRT_PROCESS_INDEX": str(group.rank),
        "PJRT_LOCAL_PROCESS_RANK": str(group.local_rank),
        "PJRT_LOCAL_PROCESS_COUNT": str(group.local_size),
        "RANK": str(group.rank),  # importing torch-neuronx sets the index and the local rank from these two
        "LOCAL_RANK": str(group.local_rank),
    }


def _open(placement: Placement, kind: str, index: int) -> Backend:
    from torch_xla import runtime
    from torch_xla.core import xla_model

    from kvferry.kernels.neuron.backend import XlaBackend

    group, devices = placement.group, xla_model.get_xla_supported_devices()
    found = xla_model.xla_real_devices(devices)
    if not found[0].startswith(kind) or group.size not in (1, runtime.global_runtime_device_count()):
        raise DeviceMissing(
            f"XLA has started in this process with the devices {', '.join(found)}, but {group.size} of type {kind} "
            "are needed. It can't start twice: use a new process."
        )
    device = torch.device(devices[index])
    xla_model.set_replication(device, devices if group.size > 1 else [])
    if placement.threads:
        torch.set_num_threads(placement.threads)
    return XlaBackend(device, group)
