"""A model and its settings with every `auto` settled, from the config alone."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.exports import export_files
from kvferry.engine.models.families import FAMILIES
from kvferry.engine.models.fitting import fit_to_device
from kvferry.engine.models.groups import LayerGroups
from kvferry.engine.models.shard import Shard, evened
from kvferry.engine.models.source import ModelSource, read_json
from kvferry.engine.models.spec import ModelSpec
from kvferry.engine.models.weights import WeightMap
from kvferry.engine.settings import EngineSettings
from kvferry.kernels.devices import uses_neuron_cores
from kvferry.kernels.neuron.cores import visible_cores
from kvferry.kernels.operands import KVShape
from kvferry.kernels.quantization import bytes_per_weight
from kvferry.kernels.registry import FIRST_WITH_BFLOAT16, Gpu, Needs, installed
from kvferry.kernels.selection import devices_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    source: ModelSource  # pinned: a hub model's revision is a commit
    settings: EngineSettings
    spec: ModelSpec
    device: str
    dtype: torch.dtype
    kv_dtype: torch.dtype
    eos_ids: frozenset[int]

    @classmethod
    def of(cls, model: str, settings: EngineSettings) -> "Blueprint":
        source = ModelSource(model, settings.revision).pinned()
        folder = source.folder()
        config = _read_config(model, folder)
        spec = FAMILIES[config.model_type](config)
        if settings.max_model_len and settings.max_model_len > spec.context:
            raise ConfigError(
                f"max_model_len is {settings.max_model_len:,}, but the model's context is {spec.context:,} tokens. "
                "Lower max_model_len."
            )
        dtype = _choose_dtype(settings.dtype, config.dtype, spec)
        device = _choose_device(settings)
        settings = fit_to_device(settings, device, spec, dtype, source)
        kv_name = settings.kv_cache_dtype.replace("u8", "uint8")
        kv_dtype = dtype if kv_name == "auto" else getattr(torch, kv_name)
        return cls(source, settings, spec, device, dtype, kv_dtype, _eos_ids(config, folder))

    @property
    def in_host_memory(self) -> bool:
        return self.device != "cuda" and not uses_neuron_cores(self.device, self.settings.attention_backend)

    def fitted_to(self, gpu: Gpu) -> "Blueprint":
        """With a dtype that this card has. Only a rank knows its card."""
        if self.dtype != torch.bfloat16 or gpu.capability >= FIRST_WITH_BFLOAT16:
            return self
        lack, name = f"The {gpu.name} has no bfloat16", "float16"
        if self.spec.overflows_float16:
            lack, name = f"{lack}, and this model's activations overflow float16", "float32"
        if self.settings.dtype != "auto":
            raise ConfigError(f"{lack}. Set dtype to {name}.")
        logger.warning("%s. Using %s.", lack, name)
        dtype = getattr(torch, name)
        return replace(self, dtype=dtype, kv_dtype=dtype if self.settings.kv_cache_dtype == "auto" else self.kv_dtype)

    def needs(self, shard: Shard) -> Needs:
        spec = self.spec
        dtype, kv_dtype = (str(each).removeprefix("torch.") for each in (self.dtype, self.kv_dtype))
        needs = Needs(len(shard.heads), len(shard.kv_heads), spec.head_dim, self.settings.block_size, dtype, kv_dtype)
        if self.device == "cpu":  # one kernel serves every kind of layer, so models of one shape share a verdict
            return needs
        return replace(
            needs, masks=tuple(sorted({(bool(window), bool(spec.attention_cap)) for window in spec.windows}))
        )

    @cached_property
    def groups(self) -> LayerGroups:
        return LayerGroups.of(self.spec.windows)

    @cached_property
    def shards(self) -> list[Shard]:
        ranks = self.settings.tensor_parallel_size
        shards = [Shard.of(self.spec, rank, ranks) for rank in range(ranks)]
        return evened(shards, self.spec) if self.device == "neuron" and ranks > 1 else shards

    def kv_shape(self, shard: Shard) -> KVShape:
        return KVShape(
            self.groups.size, self.settings.block_size, len(shard.kv_heads), self.spec.head_dim, self.kv_dtype
        )

    @property
    def block_bytes(self) -> int:
        """On the rank with the most KV heads."""
        return max(self.kv_shape(shard).block_bytes for shard in self.shards)

    @cached_property
    def weight_bytes(self) -> list[int]:
        """Of each rank."""
        if self.source.export:
            return [sum(path.stat().st_size for path in export_files(self.source))]
        maps, bits = [WeightMap(self.spec, shard) for shard in self.shards], self.settings.weight_bits
        if not bits or self.device == "openvino":
            return [each.parameters * (1 if bits else self.dtype.itemsize) for each in maps]
        return [
            int(sum(matrix.size * bytes_per_weight(each.bits_of(key, bits)) for key, matrix in each.matrices.items()))
            for each in maps
        ]


def _read_config(model: str, folder: Path) -> Any:
    from transformers import AutoConfig  # ranks get a finished blueprint, and need not import it

    raw = read_json(folder / "config.json")
    architectures = raw.get("architectures") or []
    generates = not architectures or any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)
    if raw.get("model_type") not in FAMILIES or not generates:
        raise ConfigError(
            f"'{model}' has the architecture {', '.join(architectures) or 'unnamed'} (model_type "
            f"{raw.get('model_type')!r}), which kvferry can't run. Use a causal model of: {', '.join(FAMILIES)}."
        )
    if raw.get("quantization_config"):
        raise ConfigError(f"'{model}' is a quantized checkpoint. Use its bfloat16, float16 or float32 original.")
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise errors of many types
        raise ConfigError(f"The config.json of '{model}' is invalid: {error}") from None


def _choose_device(settings: EngineSettings) -> str:
    name, devices = settings.attention_backend, devices_of(settings.attention_backend)
    if settings.device == "auto":
        if len(devices) == 1:
            return devices.pop()
        if "cuda" in devices and torch.cuda.is_available():
            return "cuda"
        return "neuron" if "neuron" in devices and installed("torch-neuronx") and visible_cores() else "cpu"
    if settings.device not in devices:
        raise ConfigError(
            f"attention_backend '{name}' can't run on device '{settings.device}'. Leave attention_backend at auto."
        )
    return settings.device


def _choose_dtype(asked: str, stored: torch.dtype | None, spec: ModelSpec) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, asked) if asked != "auto" else stored or torch.float32
    if dtype == torch.float16 and spec.overflows_float16:
        if asked != "auto":
            raise ConfigError("This model's activations overflow float16. Set dtype to bfloat16 or float32.")
        logger.warning("The checkpoint is float16, which this model's activations overflow. Using bfloat16.")
        return torch.bfloat16
    return dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32


def _eos_ids(config: Any, folder: Path) -> frozenset[int]:
    generation = folder / "generation_config.json"
    given = (config.eos_token_id, read_json(generation).get("eos_token_id") if generation.exists() else None)
    return frozenset(token for ids in given if ids is not None for token in (ids if isinstance(ids, list) else [ids]))
