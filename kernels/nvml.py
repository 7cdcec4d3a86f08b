"""The GPUs as their driver reports them, through nvidia-ml-py. It needs neither torch nor a CUDA context."""

from kvferry.kernels.registry import Gpu


class NoDriver(RuntimeError):
    """nvidia-ml-py or the NVIDIA driver is missing, or doesn't answer."""


def list_gpus() -> list[Gpu]:
    """All of this host's, whatever CUDA_VISIBLE_DEVICES says."""
    try:
        import pynvml
    except Exception as error:
        raise NoDriver(f"nvidia-ml-py can't be imported: {error} (pip install '.[cuda]')") from None
    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [
                Gpu(
                    pynvml.nvmlDeviceGetName(handle),
                    pynvml.nvmlDeviceGetCudaComputeCapability(handle),
                    pynvml.nvmlDeviceGetMemoryInfo(handle).total,
                    pynvml.nvmlSystemGetDriverVersion(),
                )
                for handle in handles
            ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise NoDriver(f"the NVIDIA driver doesn't answer: {error}") from None
