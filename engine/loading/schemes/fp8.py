"""`quant_method: fp8`: e4m3 codes, with a scale for the tensor, for each output or for each block."""

from typing import Any

from kvferry.engine.loading.schemes.base import EVERY_MODULE, Modules, Quantization, Unsupported, group_size, listed
from kvferry.engine.loading.schemes.row_major import RowMajor
from kvferry.kernels.packing import Packing

SCALES = ("{weight}_scale_inv", "{weight}_scale")  # despite its name, the first multiplies too


def parse(config: dict[str, Any]) -> Quantization:
    for key, known in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        if (config.get(key) or known) != known:
            raise Unsupported(f"fp8 with {key} '{config[key]}'")
    height, width = map(group_size, config.get("weight_block_size") or (None, None))
    scheme = RowMajor(Packing("e4m3", width, fp8_inputs=True), height, scales=SCALES, stacks=True)
    skipped = listed(config.get("modules_to_not_convert")) + listed(config.get("ignored_layers"))
    return Quantization("fp8", ((EVERY_MODULE, scheme),), Modules.within(skipped, "head", "table"))
