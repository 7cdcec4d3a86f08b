"""Checks an adapter that PEFT has saved against the model, without reading its weights."""

import json
import logging
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open

from kvferry.engine.adapter import Adapter
from kvferry.engine.errors import ConfigError, explain
from kvferry.engine.loading.digests import file_digest
from kvferry.engine.loading.source import ADAPTER_CONFIG, ModelSource, read_json

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
# A text prompt never reaches these parts of a model.
TOWERS = re.compile(r"\.(visual|vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector)\.")
# These matter only in training, or show in which tensors there are. Any other key that is set changes the arithmetic.
HARMLESS_KEYS = {
    *("auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config", "exclude_modules"),
    *("fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform", "lora_dropout", "megatron_config"),
    *("megatron_core", "peft_version", "qalora_group_size", "revision", "runtime_config", "target_modules"),
    # These go with `init_lora_weights`.
    *("astra_config", "corda_config", "loftq_config", "lora_ga_config"),
}
# The other ways to start an adapter also change the model's own weights.
PLAIN_VALUES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION"),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
MERGE = "Merge it into its base model with PEFT's merge_and_unload, and serve that."

logger = logging.getLogger(__name__)


class Scaling(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    r: PositiveInt
    lora_alpha: float
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], float] = {}

    def rank(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return float(alpha / self.rank(module) ** (0.5 if self.use_rslora else 1))


class Factor(NamedTuple):
    module: str  # as the adapter spells it
    side: str  # A or B


@dataclass(frozen=True)
class BaseModules:
    """What an adapter has to fit."""

    model: str
    shapes: Mapping[str, tuple[int, int]]  # [outputs, inputs] of each module that can be adapted, by its `plain_name`
    max_rank: int


def plain_name(module: str) -> str:
    """Without the prefixes that depend on which class of transformers held the model."""
    return re.sub(r"^((model|language_model|transformer)\.)*", "", module)


def factor_of(tensor: str) -> Factor | None:
    match = FACTOR.fullmatch(tensor)
    return Factor(match["module"], match["side"]) if match else None


def check_adapter(name: str, path: str, base: BaseModules, keep_copy: bool = False) -> Adapter:
    """Downloads it if `path` is a hub name. A `ConfigError` says why it can't be served."""
    try:
        source = ModelSource(path, first_file=ADAPTER_CONFIG).pinned()
        config = _read_config(source)
        scaling = _read_scaling(config)
        file = next(filter(None, map(source.file, WEIGHT_FILES)), None)
        if file is None:
            raise source.lacks(f"'{path}' has no {WEIGHT_FILES[0]}. Save it again with PEFT's save_pretrained.")
        _check_features(config)
        _check_tensors(_shapes(file), config, scaling, base)
        digest = file_digest(file)
    except (ConfigError, OSError) as error:
        raise ConfigError(f"The LoRA adapter '{name}' can't be loaded: {error}") from None
    trained_on = Path(str(config.get("base_model_name_or_path") or base.model)).name
    if trained_on.lower() not in base.model.lower():
        logger.warning("The LoRA adapter '%s' fits '%s', but was trained on '%s'.", name, base.model, trained_on)
    where = str(Path(path).expanduser().absolute()) if source.is_folder else path
    return Adapter(
        name, where, source.revision, file.name, digest, scaling.model_dump_json(), keep_copy and source.is_folder
    )


def _read_config(source: ModelSource) -> dict[str, Any]:
    if (path := source.file(ADAPTER_CONFIG)) is None:
        raise ConfigError(f"'{source.model}' has no {ADAPTER_CONFIG}. Give the folder in which PEFT saved the adapter.")
    config: dict[str, Any] = read_json(path)
    if config.get("peft_type") != "LORA":
        raise ConfigError(f"Its peft_type is {config.get('peft_type')}, and kvferry serves only LORA. {MERGE}")
    return config


def _read_scaling(config: dict[str, Any]) -> Scaling:
    try:
        return Scaling.model_validate({key: value for key, value in config.items() if value is not None})
    except ValidationError as error:
        raise ConfigError(f"In {ADAPTER_CONFIG}, {explain(error.errors())} Correct that file.") from None


def _check_features(config: dict[str, Any]) -> None:
    for key, value in config.items():
        is_read = key in Scaling.model_fields or key in HARMLESS_KEYS
        if value and not is_read and value not in PLAIN_VALUES.get(key, ()):
            raise ConfigError(f"It has {key} = {json.dumps(value)[:80]}, which kvferry doesn't support. {MERGE}")


def _shapes(file: Path) -> dict[str, tuple[int, ...]]:
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "numpy") as tensors:
                return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
        import torch  # only now, so that the ingress starts without it

        return {name: tuple(each.shape) for name, each in torch.load(file, "meta", weights_only=True).items()}
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"{file} is damaged or incomplete ({cause}). Save or download it again.") from None


def _check_tensors(
    shapes: Mapping[str, tuple[int, ...]], config: dict[str, Any], scaling: Scaling, base: BaseModules
) -> None:
    another_base = f"It was trained on another model. Serve it on {config.get('base_model_name_or_path') or 'that'}."
    kinds, sides = {_kind(module) for module in base.shapes}, set()
    for tensor, shape in shapes.items():
        if TOWERS.search(tensor):
            continue
        factor = factor_of(tensor)
        module = plain_name(factor.module) if factor else ""
        if not factor or _kind(module) not in kinds:
            raise ConfigError(
                f"It has the tensor {tensor}, but only these modules of '{base.model}' take LoRA: "
                f"{', '.join(sorted({kind.rpartition('.')[2] for kind in kinds}))}. "
                f"If it is for this model: {MERGE}"
            )
        if module not in base.shapes:
            raise ConfigError(f"It adapts {factor.module}, which '{base.model}' lacks. {another_base}")
        (outputs, inputs), rank = base.shapes[module], scaling.rank(factor.module)
        if shape != (expected := (rank, inputs) if factor.side == "A" else (outputs, rank)):
            raise ConfigError(
                f"Its tensor {tensor} has the shape {list(shape)}, but '{base.model}' needs {list(expected)} "
                f"at rank {rank}. {another_base if rank in shape else f'Correct r in {ADAPTER_CONFIG}.'}"
            )
        if rank > base.max_rank:
            raise ConfigError(f"It has rank {rank}, and max_lora_rank is {base.max_rank}. Raise max_lora_rank.")
        sides.add((module, factor.side))
    modules = {module for module, _ in sides}
    if not modules:
        raise ConfigError("It has no weights for the model's text layers. Save it again with PEFT's save_pretrained.")
    if halved := [module for module in sorted(modules) if not {(module, "A"), (module, "B")} <= sides]:
        raise ConfigError(f"It has only one of lora_A and lora_B for {halved[0]}. Save or download it again.")
    if missing := sorted(_targets(config, base) - modules):
        raise ConfigError(f"Its target_modules include {missing[0]}, for which it has no weights. {another_base}")


def _targets(config: dict[str, Any], base: BaseModules) -> set[str]:
    """The modules that it must have. An adapter of a model with fewer layers lacks some."""
    names = config.get("target_modules")
    if not isinstance(names, list) or config.get("layers_to_transform") is not None or config.get("exclude_modules"):
        return set()
    return {module for module in base.shapes if module.endswith(tuple(f".{name}" for name in names))}


def _kind(module: str) -> str:
    return re.sub(r"\.\d+\.", ".", module)


def _first_match(patterns: Mapping[re.Pattern[str], float], module: str, default: float) -> float:
    """As in PEFT, a pattern matches the module's whole name, or all of it after a dot."""
    matching = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
    return next(matching, default)
