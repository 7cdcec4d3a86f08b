"""LoRA's update of a product, in plain PyTorch."""

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.adapters import NO_ADAPTER, MatrixAdapters
from kvferry.kernels.operands import Batch


def add_updates(product: Tensor, x: Tensor, adapters: MatrixAdapters, batch: Batch) -> Tensor:
    """Add each row's update to the [rows, gate|up] product of `x`, in place."""
    assert batch.adapter_slots is not None
    slot_of_row = batch.adapter_slots[batch.sequence_of_row]
    for slot in set(batch.adapter_slots.tolist()) - {NO_ADAPTER}:
        rows = torch.from_numpy(np.flatnonzero(slot_of_row == slot)).to(x.device)
        inner = torch.einsum("ri,ski->srk", x[rows].float(), adapters.a[slot].float())
        inner *= adapters.scales[slot, :, None, None]
        segments = adapters.b[slot].float().split(list(adapters.shape.segments), dim=1)
        update = torch.cat([low @ b for low, b in zip(inner, segments, strict=True)], dim=1)
        product[rows] += update.to(product.dtype)
    return product
