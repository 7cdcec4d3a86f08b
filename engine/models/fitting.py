"""Gives settings their device's defaults, and refuses those that it can't honour."""

import torch

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.source import ModelSource
from kvferry.engine.models.spec import ModelSpec
from kvferry.engine.settings import EngineSettings
from kvferry.kernels.devices import uses_neuron_cores
from kvferry.kernels.host import multiplies_bfloat16
from kvferry.kernels.neuron.cores import ranks_problem
from kvferry.kernels.registry import OPENVINO_BLOCK


def fit_to_device(
    settings: EngineSettings, device: str, spec: ModelSpec, dtype: torch.dtype, source: ModelSource
) -> EngineSettings:
    if settings.enforce_eager and device in ("neuron", "openvino"):
        raise ConfigError(f"device '{device}' runs only compiled graphs. Leave enforce_eager off.")
    on_neuron = uses_neuron_cores(device, settings.attention_backend)
    if on_neuron and (problem := ranks_problem(settings.tensor_parallel_size)):
        raise ConfigError(problem)
    if device == "openvino":
        return _fit_to_openvino(settings, spec, dtype, source)
    if source.export:
        raise ConfigError(
            f"'{source.model}' is an OpenVINO export, which device '{device}' can't run. "
            "Set device to openvino, or use the original checkpoint."
        )
    for key, values in (("quantization", ("int8", "int4")), ("kv_cache_dtype", ("u8",))):
        if device != "cpu" and (value := getattr(settings, key)) in values:
            raise ConfigError(f"{key} '{value}' doesn't run on device '{device}'. Remove it, or set device to cpu.")
    return settings


def _fit_to_openvino(
    settings: EngineSettings, spec: ModelSpec, dtype: torch.dtype, source: ModelSource
) -> EngineSettings:
    block_size = settings.block_size if "block_size" in settings.model_fields_set else OPENVINO_BLOCK
    refusals = {
        f"needs block_size to be a multiple of {OPENVINO_BLOCK}, not {block_size}. Set it so, or leave it out": (
            block_size % OPENVINO_BLOCK
        ),
        "runs a model in one process. Set tensor_parallel_size to 1, and add replicas": (
            settings.tensor_parallel_size > 1
        ),
        "has no soft cap in its paged attention, and this model needs one. Set device to cpu": spec.attention_cap,
        "runs an export as it is. Remove quantization, or export again with --weight-format int8": (
            source.export and settings.quantization
        ),
        "quantizes a checkpoint only to int8. Set quantization so, or set device to cpu": settings.weight_bits == 4,
        "runs an export with its own weights. Remove load_format": source.export and settings.load_format == "dummy",
    }
    for reason, applies in refusals.items():
        if applies:
            raise ConfigError(f"device 'openvino' {reason}.")
    usual = "float32" if dtype == torch.float32 or spec.overflows_float16 else "float16"
    if dtype == torch.bfloat16 and multiplies_bfloat16() and not settings.quantization:
        usual = "bfloat16"  # which brings bfloat16 arithmetic. Integer weights have faster products of their own.
    kv_cache_dtype = usual if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
    return settings.model_copy(update={"block_size": block_size, "kv_cache_dtype": kv_cache_dtype})
