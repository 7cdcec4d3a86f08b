"""The GPUs as their driver reports them, through nvidia-ml-py. It needs neither torch nor a CUDA context."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from kvferry.kernels.registry import PIP_INSTALL, Gpu

T = TypeVar("T")


class NoDriver(RuntimeError):
    """nvidia-ml-py or the NVIDIA driver is missing, or doesn't answer."""


class GpuLoad(NamedTuple):
    uuid: str
    used_bytes: int
    total_bytes: int
    utilization: float  # 0 to 1


def list_gpus() -> list[Gpu]:
    def describe(nvml: Any, handle: Any) -> Gpu:
        name, capability = nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetCudaComputeCapability(handle)
        return Gpu(name, capability, nvml.nvmlDeviceGetMemoryInfo(handle).total, nvml.nvmlSystemGetDriverVersion())

    return _for_each_gpu(describe)


def gpu_loads() -> list[GpuLoad]:
    def measure(nvml: Any, handle: Any) -> GpuLoad:
        memory, busy = nvml.nvmlDeviceGetMemoryInfo(handle), nvml.nvmlDeviceGetUtilizationRates(handle).gpu
        return GpuLoad(nvml.nvmlDeviceGetUUID(handle), memory.used, memory.total, busy / 100)

    return _for_each_gpu(measure)


def _for_each_gpu(read: Callable[[Any, Any], T]) -> list[T]:
    """All of this host's, whatever CUDA_VISIBLE_DEVICES says."""
    try:
        import pynvml
    except Exception as error:
        raise NoDriver(f"nvidia-ml-py can't be imported: {error} ({PIP_INSTALL} '.[cuda]')") from None
    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [read(pynvml, handle) for handle in handles]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise NoDriver(f"the NVIDIA driver doesn't answer: {error}") from None
