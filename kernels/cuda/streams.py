"""Streams, events, pinned memory, graphs and memory counts: all that only a real GPU has."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from kvferry.kernels.contract import MemoryUse
from kvferry.kernels.registry import FIRST_WITH_FP8

HOPPER = 9  # compute capability

Recording = tuple[Callable[[], None], Tensor]  # how to replay it, and the tensor that holds its result


class Streams:
    """On any other device, streams and events are torch's stand-ins, which do each thing at once."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._real = device, device.type == "cuda"
        self._api: Any = torch.cuda if self._real else torch.cpu
        self.enter_thread()
        self.side = self._api.Stream()
        self.multiprocessors: int = self._api.get_device_properties(device).multi_processor_count if self._real else 16
        self.card = torch.cuda.get_device_name(device) if self._real else device.type
        self.capability = torch.cuda.get_device_capability(device) if self._real else (9, 0)
        self._free_at_start = 0
        if self._real:
            self._free_at_start = torch.cuda.mem_get_info()[0]
            torch.cuda.reset_peak_memory_stats()

    @property
    def has_fp8(self) -> bool:
        """Whether the card converts and multiplies FP8 itself."""
        return self.capability >= FIRST_WITH_FP8

    @property
    def main(self) -> Any:
        return self._api.current_stream()

    def enter_thread(self) -> None:
        if self._real:
            torch.cuda.set_device(self.device)

    def on_side(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self._api.stream(self.side)
        return context

    def mark(self, stream: Any) -> Any:
        """An event that is done when all that is in the stream by now is."""
        event = self._api.Event()
        event.record(stream)
        return event

    def pinned(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, pin_memory=self._real)

    def for_both(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Device memory that isn't reused, once freed, until the side stream has done with it."""
        memory = torch.empty(size, dtype=dtype, device=self.device)
        if self._real:
            memory.record_stream(self.side)
        return memory

    def upload(self, data: Tensor) -> Tensor:
        # torch doesn't hand out pinned memory again until the copies from it are done.
        return self.pinned(data.shape, data.dtype).copy_(data).to(self.device, non_blocking=True)

    def download(self, data: Tensor) -> Callable[[], Tensor]:
        on_host = self.pinned(data.shape, data.dtype).copy_(data, non_blocking=True)
        copied = self.mark(self.main)

        def wait() -> Tensor:
            copied.synchronize()
            return on_host

        return wait

    def recorder(self) -> Callable[[Callable[[], Tensor]], Recording]:
        """Records CUDA graphs that share their memory, so only one's result is valid at a time."""
        pool = torch.cuda.graph_pool_handle()

        def record(work: Callable[[], Tensor]) -> Recording:
            graph = torch.cuda.CUDAGraph()
            # The outer context brings back the main stream, which a failed capture wouldn't.
            with torch.cuda.stream(self.main), torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                result = work()
            return graph.replay, result

        return record

    def memory_use(self) -> MemoryUse | None:
        """By the driver's count, which takes in what libraries and graphs hold outside torch's allocator."""
        if not self._real:
            return None
        torch.cuda.synchronize()
        given_back = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        spare = torch.cuda.mem_get_info()[0] - given_back
        # Another process may have freed memory meanwhile.
        return MemoryUse(max(self._free_at_start - spare, torch.cuda.max_memory_reserved()), spare)

    def release_memory(self) -> None:
        gc.collect()
        if self._real:
            torch.cuda.empty_cache()
