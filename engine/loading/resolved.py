"""A model and its settings with every `auto` settled, from the config alone."""

import logging
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from kvferry.engine.cache.spec import LayerGroups
from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.checkpoint import Checkpoint
from kvferry.engine.loading.config import describe, is_bare, read_config
from kvferry.engine.loading.drafts import DraftModel, check_draft, draft_groups, mtp_spec, within_window
from kvferry.engine.loading.embedding import MODULES
from kvferry.engine.loading.exports import check_export, export_files
from kvferry.engine.loading.footprint import Footprint, footprint
from kvferry.engine.loading.generation import GenerationConfig, read_generation_config
from kvferry.engine.loading.quantization import read_quantization, rounding
from kvferry.engine.loading.schemes.base import Quantization
from kvferry.engine.loading.source import ModelSource
from kvferry.engine.loading.storage import Storage
from kvferry.engine.loading.tensors import StoredTensors
from kvferry.engine.loading.weight_files import main_file, stored_tensors, weight_files
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import MatrixSource
from kvferry.engine.models.spec import ModelSpec
from kvferry.engine.models.weights import WeightMap
from kvferry.engine.request import Limits
from kvferry.engine.settings import EngineSettings
from kvferry.kernels.operands import KVShape, StateShape
from kvferry.kernels.platform import Platform, Wants
from kvferry.kernels.platforms import choose_platform
from kvferry.kernels.quantization import bytes_per_weight
from kvferry.kernels.registry import FIRST_WITH_BFLOAT16, FP8_NAME, Candidate, Gpu, Needs, candidates, devices_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedConfig:
    source: ModelSource  # pinned: a hub model's revision is a commit
    settings: EngineSettings
    spec: ModelSpec
    platform: Platform
    dtype: torch.dtype
    kv_dtype: torch.dtype
    generation: GenerationConfig
    tokenizer_source: ModelSource
    quantization: Quantization | None = None  # the checkpoint's. That of `settings` is done as the weights load
    draft_model: DraftModel | None = None
    is_draft: bool = False

    @classmethod
    def of(cls, model: str, settings: EngineSettings) -> "ResolvedConfig":
        """With `tensor_parallel_size: auto` it has one rank, and `with_fewest_ranks` goes on from there."""
        settings = settings.model_copy(update={"tensor_parallel_size": settings.tensor_parallel_size or 1})
        source = ModelSource(model, settings.revision).pinned()
        config = read_config(source, settings.hf_overrides)
        quantization = read_quantization(source, settings.hf_overrides)
        settings = settings.model_copy(update={"quantization": rounding(settings.quantization, quantization, model)})
        spec = _without_absent_head(describe(config, model), config, source, settings.load_format == "dummy")
        if settings.max_model_len and settings.max_model_len > spec.context:
            raise ConfigError(
                f"max_model_len is {settings.max_model_len:,}, but the model's context is {spec.context:,} tokens. "
                "Lower max_model_len."
            )
        dtype = _choose_dtype(settings.dtype, config.dtype or (torch.bfloat16 if quantization else None), spec)
        platform = choose_platform(settings.device, settings.attention_backend)
        settings = _fitted(settings, platform, spec, dtype, source)
        kv_name = settings.kv_cache_dtype.replace("u8", "uint8").replace("fp8", FP8_NAME)
        kv_dtype = dtype if kv_name == "auto" else getattr(torch, kv_name)
        WeightMap(spec, Shard(ranks=settings.tensor_parallel_size))  # each part refuses a split that it can't make
        generation = read_generation_config(source, config, settings.generation_config)
        tokenizer = source
        if settings.tokenizer not in (None, model):
            tokenizer = ModelSource(str(settings.tokenizer), first_file="tokenizer_config.json").pinned()
        resolved = cls(source, settings, spec, platform, dtype, kv_dtype, generation, tokenizer, quantization)
        try:
            return replace(resolved, draft_model=_find_draft(resolved, config))
        except ConfigError as error:
            raise ConfigError(f"speculative_config: {error}") from None

    @cached_property
    def draft(self) -> "ResolvedConfig | None":
        """The model that drafts for this one. It has the same device, ranks and dtypes."""
        if not self.draft_model:
            return None
        source, spec, quantization, rounded = self.draft_model
        settings = self.settings.model_copy(update={"quantization": rounded, "enable_lora": False})
        draft = replace(self, source=source, settings=settings, spec=spec, quantization=quantization)
        return replace(draft, draft_model=None, is_draft=True)

    def check_checkpoint(self) -> None:
        """Compare it with its config, before any weight is read or downloaded."""
        if self.settings.load_format == "dummy":
            return
        if self.settings.load_format == "safetensors" and ".safetensors" not in main_file(self.source):
            raise ConfigError(f"'{self.source.model}' has no safetensors weights. Set load_format to auto.")
        if self.source.export:
            check_export(self.source)
        elif tensors := stored_tensors(self.source, self.spec):
            self.storage(tensors).fit(self.spec)
        if self.draft:
            self.draft.check_checkpoint()

    def storage(self, tensors: StoredTensors | None) -> Storage:
        to_fp8 = self.settings.quantization == "fp8"
        return Storage(self.source.model, self.spec.names.prefix, self.quantization, tensors, to_fp8)

    def known_tensors(self) -> StoredTensors | None:
        """Of a quantized checkpoint, if they can be had without a download. A plan needs only a config."""
        with suppress(ConfigError):
            if self.quantization and self.settings.load_format != "dummy":
                return stored_tensors(self.source, self.spec)
        return None

    @property
    def may_pack(self) -> bool:
        return _may_pack(self.platform, self.settings)

    @cached_property
    def footprints(self) -> list[Footprint]:
        """Of each rank, or none if no weight stays packed."""
        if not (self.may_pack and (self.quantization or self.settings.quantization == "fp8")):
            return []
        storage = self.storage(self.known_tensors())
        spec = storage.fit(self.spec) if storage.tensors else self.spec
        if spec.tied_head != self.spec.tied_head and not storage.has_own_head(spec):
            spec = self.spec  # it is most likely a copy of the embedding
        maps = (storage.weight_map(spec, shard) for shard in self.shards)
        return [footprint(storage, each, spec.tied_head, self.dtype.itemsize) for each in maps]

    def limits(self, max_model_len: int, more_eos_ids: frozenset[int]) -> Limits:
        generation, spec = self.generation, self.spec
        eos_ids = generation.eos_ids | more_eos_ids
        return Limits(spec.vocab_size, max_model_len, eos_ids, generation.defaults, spec.generates)

    def split(self, ranks: int) -> "ResolvedConfig":
        """Over this many ranks, if the model and the device allow that."""
        settings = self.settings.model_copy(update={"tensor_parallel_size": ranks})
        WeightMap(self.spec, Shard(ranks=ranks))
        if self.draft:
            self.draft.split(ranks)
        return replace(self, settings=_fitted(settings, self.platform, self.spec, self.dtype, self.source))

    def sized_for(self, memory: int) -> "ResolvedConfig":
        """With the limits on a step that suit a device of this size, where the user has set none."""
        limits = self.platform.step_limits(memory)
        defaults = limits._asdict() if limits else {}
        unset = {key: value for key, value in defaults.items() if key not in self.settings.model_fields_set}
        return replace(self, settings=self.settings.model_copy(update=unset))

    def fitted_to(self, gpu: Gpu | None) -> "ResolvedConfig":
        """With a dtype that this card has. Only a rank knows its card."""
        if gpu is None or self.dtype != torch.bfloat16 or gpu.capability >= FIRST_WITH_BFLOAT16:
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
        """Those of any draft too, which runs on the same back end."""
        models = [self, self.draft] if self.draft else [self]
        attention, block_size = [each for model in models for each in model.spec.attention], self.settings.block_size
        first, *others = dict.fromkeys(
            (len(each.heads_of(shard).held), len(shard.kv_heads(each.kv_heads).held), each.head_dim)
            for each in attention
        )
        needs = Needs(*first, block_size, _name(self.dtype), _name(self.kv_dtype))
        features = {each for model in models for each in _features(model.spec, model.settings)}
        needs = replace(needs, features=tuple(sorted(features)), other_heads=tuple(others))
        needs = replace(needs, batch_invariant=self.settings.batch_invariant)
        packings = {each for model in models if model.footprints for each in model.footprints[shard.rank].packings}
        needs = replace(needs, packings=tuple(sorted(packings)))
        if state := self.state_shape(shard):
            needs = replace(needs, state=astuple(state)[1:])
        masks = {(bool(each.window), bool(each.soft_cap)) for each in attention}
        return needs if self.platform.tests_every_mask else replace(needs, masks=tuple(sorted(masks)))

    @cached_property
    def groups(self) -> LayerGroups:
        if self.is_draft:
            return draft_groups(self.spec)
        return LayerGroups.of([layer.mixer.cache for layer in self.spec.layers])

    @cached_property
    def shards(self) -> list[Shard]:
        ranks = self.settings.tensor_parallel_size
        return [Shard(rank, ranks, even=self.platform.even_shards and ranks > 1) for rank in range(ranks)]

    def kv_shapes(self, shard: Shard) -> list[KVShape]:
        """Of each KV store."""
        return [
            KVShape(layers, self.settings.block_size, len(shard.kv_heads(kv_heads).held), head_dim, self.kv_dtype)
            for layers, kv_heads, head_dim in self.groups.shapes
        ]

    def kv_shape(self, shard: Shard) -> KVShape:
        """Of the first KV store, which is the only one of most models."""
        return self.kv_shapes(shard)[0]

    def state_shape(self, shard: Shard) -> StateShape | None:
        layers = self.spec.delta_nets
        return layers[0].state_shape(shard, len(layers)) if layers else None

    @cached_property
    def block_bytes(self) -> int:
        """In all the stores of the rank with the most KV heads."""
        return max(sum(shape.block_bytes for shape in self.kv_shapes(shard)) for shard in self.shards)

    @property
    def all_block_bytes(self) -> int:
        """With any draft's KV, which goes by the same block numbers."""
        return self.block_bytes + (self.draft.block_bytes if self.draft else 0)

    @property
    def all_weight_bytes(self) -> list[int]:
        """Of each rank, with any draft's."""
        if not self.draft:
            return self.weight_bytes
        return [own + drafts for own, drafts in zip(self.weight_bytes, self.draft.weight_bytes, strict=True)]

    @cached_property
    def slot_bytes(self) -> int:
        """Of one sequence's recurrent state, on the rank with the most heads. 0 for a model without any."""
        return max(shape.slot_bytes if (shape := self.state_shape(shard)) else 0 for shard in self.shards)

    @cached_property
    def weight_bytes(self) -> list[int]:
        """Of each rank."""
        if self.source.export:
            return [sum(path.stat().st_size for path in export_files(self.source))]
        if self.footprints:
            return [each.size for each in self.footprints]
        maps, bits = [WeightMap(self.spec, shard) for shard in self.shards], self.settings.weight_bits
        if not bits or not self.platform.group_scales:
            return [each.parameters * (1 if bits else self.dtype.itemsize) for each in maps]

        def size(matrix: MatrixSource) -> float:
            own = matrix.bits(bits)
            return matrix.size * (bytes_per_weight(own) if own else self.dtype.itemsize)

        return [int(sum(map(size, each.every_matrix()))) for each in maps]


def _find_draft(target: ResolvedConfig, config: Any) -> DraftModel | None:
    wanted, settings, platform = target.settings.speculative_config, target.settings, target.platform
    if not wanted or wanted.method == "ngram":
        return None
    if platform.traces_model or platform.compiled_only:
        raise ConfigError(
            f"{wanted.method} doesn't run on device '{platform.name}'. Use ngram, or set device to cpu or cuda."
        )
    if wanted.method == "mtp":
        spec = mtp_spec(target.source.model, config, target.spec)
        return DraftModel(target.source, spec, target.quantization, settings.quantization)
    assert wanted.model
    own = {"revision": wanted.revision, "quantization": wanted.quantization, "dtype": _name(target.dtype)}
    neither: dict[str, Any] = {"speculative_config": None, "max_model_len": None, "tokenizer": None, "hf_overrides": {}}
    same = {"device": platform.name, "generation_config": "none", "enable_lora": False}
    draft = ResolvedConfig.of(wanted.model, settings.model_copy(update=own | neither | same))
    check_draft(draft.source, draft.spec, target.tokenizer_source, target.spec)
    return DraftModel(
        draft.source, within_window(draft.spec, target.spec), draft.quantization, draft.settings.quantization
    )


def _fitted(
    settings: EngineSettings, platform: Platform, spec: ModelSpec, dtype: torch.dtype, source: ModelSource
) -> EngineSettings:
    """With the device's defaults. What the device can't honour is refused."""
    if platform.name not in devices_of(name := settings.attention_backend):
        raise ConfigError(
            f"attention_backend '{name}' can't run on device '{platform.name}'. Leave attention_backend at auto."
        )
    features, on_device = _features(spec, settings), [each for each in candidates() if each.device == platform.name]
    lacks = [each.lack(features) for each in on_device if name in ("auto", each.name)]
    if all(lacks):
        subject, remedy = f"device '{platform.name}'", "Set device to cpu or cuda"
        if not all(each.lack(features) for each in on_device):
            subject, remedy = f"attention_backend '{name}'", "Leave attention_backend at auto"
        raise ConfigError(f"{subject} can't serve '{source.model}': {lacks[0]}. {remedy}.")
    if settings.quantization == "fp8" and not _may_pack(platform, settings):
        raise ConfigError(
            f"quantization 'fp8' doesn't run on device '{platform.name}'. Remove it, or set device to cpu or cuda."
        )
    wants = Wants(
        model=source.model,
        ranks=settings.tensor_parallel_size,
        block_size=settings.block_size if "block_size" in settings.model_fields_set else platform.block_size,
        dtype=_name(dtype),
        kv_cache_dtype=settings.kv_cache_dtype,
        quantization=settings.quantization if settings.weight_bits else None,
        enforce_eager=settings.enforce_eager,
        dummy_weights=settings.load_format == "dummy",
        is_export=bool(source.export),
        soft_cap=any(each.soft_cap for each in spec.attention),
        overflows_float16=spec.overflows_float16,
        features=features,
        attention_backend=name,
    )
    if refusal := platform.refusal(wants):
        raise ConfigError(refusal)
    kv_cache_dtype = platform.kv_cache_dtype(wants) if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
    return settings.model_copy(update={"block_size": wants.block_size, "kv_cache_dtype": kv_cache_dtype})


def _features(spec: ModelSpec, settings: EngineSettings) -> tuple[str, ...]:
    return tuple(sorted(spec.features | ({"lora"} if settings.enable_lora else set())))


def _may_pack(platform: Platform, settings: EngineSettings) -> bool:
    """Whether a back end that may be chosen keeps quantized weights as small as they are stored."""
    return any(each.packs for each in _candidates(platform, settings))


def _candidates(platform: Platform, settings: EngineSettings) -> list[Candidate]:
    """Those that may be chosen, best first."""
    name = settings.attention_backend
    return [each for each in candidates() if each.device == platform.name and name in ("auto", each.name)]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
        if tensors.weight_shape(f"{spec.names.head}.weight"):
            return spec
    return replace(spec, names=replace(spec.names, head=None))
