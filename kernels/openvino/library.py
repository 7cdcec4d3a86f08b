"""Imports OpenVINO without its telemetry, which would report the import itself to its makers."""

import importlib
import sys
from typing import Any

import numpy as np
import torch

_TELEMETRY = "openvino_telemetry"


def _import_quietly() -> Any:
    """OpenVINO takes a stub when that package can't be imported."""
    if _TELEMETRY in sys.modules:  # the program has chosen to use it
        return importlib.import_module("openvino")
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_TELEMETRY]


ov = _import_quietly()
ops = ov.opset13
transformations = importlib.import_module("openvino._offline_transformations")

Node = Any  # one output of an operation
Model = Any

TYPES = {
    torch.float32: ov.Type.f32,
    torch.float16: ov.Type.f16,
    torch.bfloat16: ov.Type.bf16,
    torch.int8: ov.Type.i8,
    torch.uint8: ov.Type.u8,
}


def shared(tensor: torch.Tensor) -> Any:
    """An OpenVINO tensor on the same memory."""
    assert tensor.is_contiguous()
    array = tensor.view(torch.float16).numpy() if tensor.dtype == torch.bfloat16 else tensor.numpy()
    return ov.Tensor(array, list(tensor.shape), TYPES[tensor.dtype])


def parameter(name: str, kind: Any, *shape: int) -> Any:
    """-1 is a size that varies."""
    node = ops.parameter(ov.PartialShape(list(shape)), kind, name)
    node.output(0).set_names({name})
    return node


def integers(*values: int) -> Node:
    return ops.constant(np.array(values, np.int32))
