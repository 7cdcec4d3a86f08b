"""NVIDIA's Model Optimizer. Its `quant_algo` is in config.json, or in hf_quant_config.json."""

import fnmatch
import re
from collections import defaultdict
from typing import Any

from kvferry.engine.loading.schemes.base import (
    EVERY_MODULE,
    Modules,
    Quantization,
    Scheme,
    Unsupported,
    group_size,
    listed,
)
from kvferry.engine.loading.schemes.mxfp4 import MXFP4
from kvferry.engine.loading.schemes.row_major import RowMajor
from kvferry.kernels.packing import Packing


def parse(config: dict[str, Any]) -> Quantization:
    config = config.get("quantization") or config
    rules: tuple[tuple[Modules, Scheme], ...] = ()
    if config.get("quant_algo") == "MIXED_PRECISION":
        modules = defaultdict(list)
        for name, own in config["quantized_layers"].items():
            modules[_scheme(own)].append(rf"{re.escape(name)}(?:\.|$)")
        rules = tuple((Modules.of(names), scheme) for scheme, names in modules.items())
    elif config.get("quant_algo"):  # without one, only its KV cache was quantized
        rules = ((EVERY_MODULE, _scheme(config)),)
    skipped = listed(config.get("exclude_modules")) + listed(config.get("ignore"))
    return Quantization("modelopt", rules, Modules.of(map(fnmatch.translate, skipped), "table"))


def _scheme(config: dict[str, Any]) -> Scheme:
    algorithm, group = config["quant_algo"].upper(), group_size(config.get("group_size") or None)
    match algorithm:
        case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN":
            return RowMajor(Packing("e4m3", fp8_inputs=True))
        case "FP8_PB_WO":
            return RowMajor(Packing("e4m3", group or 128), group or 128)
        case "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8":
            packing = Packing("e2m1", group or 16, "e4m3", row_scales=True)
            return RowMajor(packing, global_scale="{module}.weight_scale_2")
        case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8":
            return RowMajor(MXFP4)
    raise Unsupported(f"ModelOpt's {algorithm}")
