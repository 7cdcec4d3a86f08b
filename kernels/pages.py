"""Host memory that costs nothing until it is touched."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch

HUGE_PAGE = 2 << 20


def zeroed(size: Sequence[int], dtype: torch.dtype, huge_pages: bool = False) -> torch.Tensor:
    """A page-aligned tensor of zeros. Unlike `torch.zeros`, it doesn't write them."""
    length = math.prod(size) * dtype.itemsize
    alignment = HUGE_PAGE if huge_pages else 1
    region = mmap.mmap(-1, length + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            region.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(region, dtype=torch.uint8)
    skip = -raw.data_ptr() % alignment
    return raw[skip : skip + length].view(dtype).view(*size)
