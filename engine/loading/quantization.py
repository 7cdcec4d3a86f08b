"""Reads what a checkpoint's config says of its quantization, and holds the `quantization` setting to that."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.overrides import overridden
from kvferry.engine.loading.schemes import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from kvferry.engine.loading.schemes.base import Quantization, Unsupported
from kvferry.engine.loading.source import ModelSource
from kvferry.engine.settings import Rounding

PARSERS = {
    "awq": awq.parse,
    "compressed-tensors": compressed_tensors.parse,
    "fp8": fp8.parse,
    "gptq": gptq.parse,
    "modelopt": modelopt.parse,
    "mxfp4": mxfp4.parse,
}
ROUNDINGS = get_args(Rounding)
KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' older name
MODELOPT = "hf_quant_config.json"


def read_quantization(source: ModelSource, overrides: Mapping[str, Any]) -> Quantization | None:
    if source.export:  # its graph has its weights as they are to run
        return None
    raw = overridden(source.settings("config.json"), overrides)
    config = next((own[key] for own in (raw, raw.get("text_config") or {}) for key in KEYS if own.get(key)), None)
    if not config and not (config := source.settings(MODELOPT)):
        return None
    try:
        is_modelopt = "quant_algo" in (config.get("quantization") or config)
        method = "modelopt" if is_modelopt else str(config.get("quant_method") or "").lower()
        if method not in PARSERS:
            raise Unsupported(f"weights quantized by {method or 'a tool that names no quant_method'}")
        return replace(PARSERS[method](config), text=json.dumps(config, sort_keys=True))
    except Unsupported as error:
        raise unsupported(source.model, error) from None
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ConfigError(
            f"The quantization config of '{source.model}' is invalid: {problem}. Download or save the model again."
        ) from None


def unsupported(model: str, what: Unsupported) -> ConfigError:
    return ConfigError(
        f"'{model}' has {what}, which kvferry can't read. Use its 16-bit original, or a checkpoint in FP8, "
        f"4- or 8-bit integers, MXFP4 or NVFP4 by one of: {', '.join(PARSERS)}."
    )


def rounding(asked: str | None, stored: Quantization | None, model: str) -> str | None:
    """What the `quantization` setting leaves to be done as the weights load."""
    if asked is None:
        return None
    # vLLM's names add their kernels' to the method's.
    if stored and (stored.method in asked or (asked == "moe_wna16" and stored.method in ("awq", "gptq"))):
        return None
    if not (stored and stored.rules):
        if asked not in ROUNDINGS:
            raise ConfigError(
                f"quantization is '{asked}', but the weights of '{model}' are not quantized. Remove it, "
                f"or have them rounded as they load with one of: {', '.join(ROUNDINGS)}."
            )
        return asked
    if asked == "fp8" and all(scheme.packing.element == "e4m3" for _, scheme in stored.rules):
        return None
    raise ConfigError(
        f"quantization is '{asked}', but '{model}' is already quantized by {stored.method}, and is never rounded "
        "again. Remove quantization."
    )
