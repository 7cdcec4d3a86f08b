"""A model and its settings with every `auto` settled, from the config alone."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.checkpoint import Checkpoint
from kvferry.engine.models.config import describe, is_bare, read_config
from kvferry.engine.models.embedding import MODULES
from kvferry.engine.models.exports import export_files
from kvferry.engine.models.fitting import fit_to_device
from kvferry.engine.models.generation import GenerationConfig, read_generation_config
from kvferry.engine.models.groups import LayerGroups
from kvferry.engine.models.shard import Shard, evened
from kvferry.engine.models.source import ModelSource
from kvferry.engine.models.spec import ModelSpec
from kvferry.engine.models.weight_files import stored_tensors, weight_files
from kvferry.engine.models.weights import WeightMap
from kvferry.engine.request import Limits
from kvferry.engine.settings import EngineSettings
from kvferry.kernels.devices import cuda_is_usable, uses_neuron_cores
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
    generation: GenerationConfig

    @classmethod
    def of(cls, model: str, settings: EngineSettings) -> "Blueprint":
        source = ModelSource(model, settings.revision).pinned()
        config = read_config(source)
        spec = _without_absent_head(describe(config, model), config, source, settings.load_format == "dummy")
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
        generation = read_generation_config(source, config, settings.generation_config == "auto")
        return cls(source, settings, spec, device, dtype, kv_dtype, generation)

    def limits(self, max_model_len: int, more_eos_ids: frozenset[int]) -> Limits:
        generation, spec = self.generation, self.spec
        eos_ids = generation.eos_ids | more_eos_ids
        return Limits(spec.vocab_size, max_model_len, eos_ids, generation.defaults, spec.generates)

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


def _choose_device(settings: EngineSettings) -> str:
    name, devices = settings.attention_backend, devices_of(settings.attention_backend)
    if settings.device == "auto":
        if len(devices) == 1:
            return devices.pop()
        if "cuda" in devices and cuda_is_usable():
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


def _without_absent_head(spec: ModelSpec, config: Any, source: ModelSource, dummy: bool) -> ModelSpec:
    """Only an embedding model may lack its head. Its config doesn't always say that it does."""
    if spec.tied_head or source.export:
        return spec
    if not is_bare(config):
        if dummy or MODULES not in source.names():
            return spec
        tensors = stored_tensors(source, spec) or Checkpoint(weight_files(source), spec.names.prefix).tensors
        if tensors.shape(f"{spec.names.head}.weight"):
            return spec
    return replace(spec, names=replace(spec.names, head=None))
