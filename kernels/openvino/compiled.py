"""Compiles a graph for the CPU, on a given store's memory."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvferry.kernels.host import usable_cores
from kvferry.kernels.openvino.library import TYPES, Model, ov, shared
from kvferry.kernels.openvino.paging import KINDS, describe_heads, values_of
from kvferry.kernels.openvino.store import OpenVinoStore
from kvferry.kernels.operands import Batch

ACTIVATION_GROUP = 32  # beside integer weights, this many inputs share a scale as they are rounded to 8 bits


@cache
def core() -> Any:
    made = ov.Core()
    made.get_versions("CPU")  # loads the plugin, without which a saved graph's paged attention is unknown
    return made


class Compiled:
    def __init__(self, model: Model, threads: int | None, store: OpenVinoStore | None = None) -> None:
        properties = {
            "INFERENCE_PRECISION_HINT": TYPES[store.arithmetic] if store else ov.Type.f32,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": ACTIVATION_GROUP,
            "NUM_STREAMS": 1,
            "INFERENCE_NUM_THREADS": threads or usable_cores(),
            "ENABLE_CPU_PINNING": False,  # or all replicas on a host would take the same cores
        }
        if threads:  # left to itself it stops at one thread to a core, whatever the count
            properties |= {"ENABLE_HYPER_THREADING": True, "SCHEDULING_CORE_TYPE": "ANY_CORE"}
        if store:
            shape = store.shape
            describe_heads(model, shape.kv_heads, shape.head_dim)
            for kind in ("KEY", "VALUE"):
                properties[f"{kind}_CACHE_PRECISION"] = TYPES[shape.dtype]
                properties[f"{kind}_CACHE_GROUP_SIZE"] = shape.head_dim
                # By channel, the default for keys, each new token would rewrite those before it in its block.
                properties[f"{kind}_CACHE_QUANT_MODE"] = "BY_TOKEN"
        _keep_weights_narrow(model)
        self.model = core().compile_model(model, "CPU", properties)
        self._request, self._store = self.model.create_infer_request(), store
        self._ports = {port.any_name: port for port in self.model.inputs}
        for name, port in self._ports.items():
            kind, _, layer = name.partition(".")
            if store and kind in KINDS:
                self._request.set_tensor(port, shared(store.pages(int(layer), KINDS.index(kind))))

    def __call__(self, batch: Batch | None = None, **activations: Tensor) -> list[Tensor]:
        """The results are valid until the next call."""
        arrays: dict[str, Any] = {name: tensor.contiguous().numpy() for name, tensor in activations.items()}
        if batch:
            arrays |= {"token_ids": batch.token_ids, "positions": batch.positions}
            arrays |= values_of(batch, self._store) if self._store else {}
        for name in arrays.keys() & self._ports.keys():
            self._request.set_tensor(self._ports[name], ov.Tensor(arrays[name], shared_memory=True))
        self._request.infer(share_outputs=True)
        return [torch.from_numpy(tensor.data) for tensor in self._request.output_tensors]


def _keep_weights_narrow(model: Model) -> None:
    """Unmarked, 16-bit weights would be widened once and for all, and each step would read twice the bytes."""
    for node in model.get_ops():
        if node.get_type_name() == "Convert":
            source = node.input_value(0)
            if source.get_node().get_type_name() == "Constant" and source.element_type in (ov.Type.f16, ov.Type.bf16):
                node.rt_info["decompression_0"] = ""
