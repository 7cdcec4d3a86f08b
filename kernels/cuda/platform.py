"""NVIDIA GPUs, as the engine sees them."""

import logging

from kvferry.kernels.platform import Platform, StepLimits
from kvferry.kernels.registry import Gpu

# By the least memory, in GiB. Longer steps keep a card busier, and their activations take memory from the cache.
STEP_LIMITS = {64: StepLimits(8192, 512), 32: StepLimits(4096, 256), 0: StepLimits(2048, 256)}

logger = logging.getLogger(__name__)


class CudaPlatform(Platform):
    def is_usable(self) -> bool:
        import torch

        return torch.cuda.is_available()

    def warns(self) -> bool:
        from kvferry.kernels.cuda.gpus import gpu_problem

        if problem := gpu_problem():
            logger.warning("device 'auto' is leaving the GPU unused: %s. To do without it, set device to cpu.", problem)
        return bool(problem)

    def require(self, count: int, ranks: int) -> None:
        from kvferry.kernels.cuda.gpus import require_gpus

        require_gpus(count)

    def gpu(self, index: int) -> Gpu:
        from kvferry.kernels.cuda.gpus import describe_gpu

        return describe_gpu(index)

    def memory(self, index: int, local_ranks: int) -> int:
        return self.gpu(index).memory

    def step_limits(self, memory: int) -> StepLimits:
        return next(limits for least, limits in STEP_LIMITS.items() if memory >= least << 30)


CUDA = CudaPlatform("cuda", ray_resource="GPU", is_gpu=True, fp8_kv=True)
