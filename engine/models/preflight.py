"""Checks a checkpoint against its config before any weight is read or downloaded."""

import logging

import huggingface_hub
from huggingface_hub import errors

from kvferry.engine.errors import ConfigError
from kvferry.engine.models.blueprint import Blueprint
from kvferry.engine.models.checkpoint import Checkpoint, Shapes, check_tensors
from kvferry.engine.models.exports import check_export
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.source import ModelSource
from kvferry.engine.models.weights import WeightMap

logger = logging.getLogger(__name__)


def check_checkpoint(blueprint: Blueprint) -> None:
    if blueprint.settings.load_format == "dummy":
        return
    if blueprint.source.export:
        return check_export(blueprint.source)
    source = blueprint.source
    here = source.is_folder or any(any(source.folder().glob(kind)) for kind in ("*.safetensors", "*.bin"))
    if source.is_folder:
        shapes: Shapes | None = Checkpoint(source.weight_files()).shapes
    else:  # the loader checks downloaded files in any case
        shapes = None if here else _shapes_on_hub(source)
    if shapes is not None:
        check_tensors(source.model, shapes, WeightMap(blueprint.spec, Shard.of(blueprint.spec)).expected_tensors())


def _shapes_on_hub(source: ModelSource) -> Shapes | None:
    """From the headers of the safetensors files, which take a small request each."""
    try:
        metadata = huggingface_hub.get_safetensors_metadata(source.model, revision=source.revision)
    except errors.RemoteEntryNotFoundError as error:
        raise ConfigError(
            f"'{source.model}' lacks a shard that its index lists ({error}). Use another revision."
        ) from None
    except Exception as error:  # a .bin checkpoint, or a mirror without range requests
        logger.debug("Can't read the tensors' shapes from the hub: %s", error)
        return None
    files = metadata.files_metadata.values()
    return {name: tuple(tensor.shape) for file in files for name, tensor in file.tensors.items()}
