"""OpenVINO, as the engine sees it."""

from kvferry.kernels.host import multiplies_bfloat16
from kvferry.kernels.platform import Platform, Wants
from kvferry.kernels.registry import OPENVINO_BLOCK


class OpenVinoPlatform(Platform):
    def kv_cache_dtype(self, wants: Wants) -> str:
        # This brings bfloat16 arithmetic. Integer weights have faster products of their own.
        if wants.dtype == "bfloat16" and multiplies_bfloat16() and not wants.quantization:
            return "bfloat16"
        return "float32" if wants.dtype == "float32" or wants.overflows_float16 else "float16"

    def refusal(self, wants: Wants) -> str | None:
        size = wants.block_size
        refusals = {
            f"needs block_size to be a multiple of {OPENVINO_BLOCK}, not {size}. Set it so, or leave it out": (
                size % OPENVINO_BLOCK
            ),
            "runs a model in one process. Set tensor_parallel_size to 1, and add replicas": wants.ranks > 1,
            "has no soft cap in its paged attention, and this model needs one. Set device to cpu": wants.soft_cap,
            "runs an export as it is. Remove quantization, or export again with --weight-format int8": (
                wants.is_export and wants.quantization
            ),
            "quantizes a checkpoint only to int8. Set quantization so, or set device to cpu": (
                wants.quantization == "int4"
            ),
            "runs no export of this family. Use the original checkpoint": wants.is_export and wants.features,
            "runs an export with its own weights. Remove load_format": wants.is_export and wants.dummy_weights,
        }
        own = (f"device 'openvino' {reason}." for reason, applies in refusals.items() if applies)
        return super().refusal(wants) or next(own, None)


OPENVINO = OpenVinoPlatform(
    "openvino", block_size=OPENVINO_BLOCK, compiled_only=True, traces_model=True, quantizes=True, group_scales=False
)
