"""Chooses a model's weight files as transformers does."""

import fnmatch
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath

import huggingface_hub

from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.checkpoint import Checkpoint
from kvferry.engine.loading.source import ModelSource, read_json
from kvferry.engine.loading.tensors import OTHER_PARTS, StoredTensors
from kvferry.engine.models.families import HYBRIDS, WRAPPERS
from kvferry.engine.models.mtp import MTP, MtpSpec
from kvferry.engine.models.spec import ModelSpec

INDEX = ".index.json"
SAFETENSORS = ("model.safetensors", f"model.safetensors{INDEX}")  # in order of preference
PICKLED = ("pytorch_model.bin", f"pytorch_model.bin{INDEX}")

logger = logging.getLogger(__name__)


def main_file(source: ModelSource) -> str:
    """The name of the file that holds the weights, or that lists their shards."""
    if named := source.settings("config.json").get("transformers_weights"):
        return _inside(named, source)
    names = source.names()
    if found := [name for name in (*SAFETENSORS, *PICKLED) if name in names]:
        return found[0]
    others = sorted(name for kind in ("*.safetensors", "*.bin", "*.gguf") for name in fnmatch.filter(names, kind))
    raise source.lacks(
        f"'{source.model}' has no {SAFETENSORS[0]} or {PICKLED[0]}, whole or with an index of its shards"
        f"{f', but only files such as {others[0]}' if others else ''}. "
        "Use a checkpoint saved by transformers, or load_format: dummy."
    )


def weight_files(source: ModelSource, or_pickled: bool = True, mtp: bool = False) -> list[Path]:
    """Downloads them if need be. With `mtp`, those of the multi-token-prediction layer."""
    main = main_file(source)
    try:
        return [_required(source, name, main) for name in _parts(source, main, mtp)]
    except ConfigError:
        # Without the hub, the same commit's weights in the other format will do.
        pickled = next((name for name in PICKLED if or_pickled and source.cached(name)), None)
        if source.is_folder or main not in SAFETENSORS or not (paths := pickled and _cached(source, pickled, mtp)):
            raise
        return paths


def stored_tensors(source: ModelSource, spec: ModelSpec) -> StoredTensors | None:
    """Their names and shapes, if those can be had without downloading weights."""
    main, mtp = main_file(source), isinstance(spec, MtpSpec)
    if source.is_folder or _cached(source, main, mtp):
        return Checkpoint(weight_files(source, mtp=mtp), spec.names.prefix).tensors
    if main in PICKLED:
        return None
    read_header = partial(huggingface_hub.parse_safetensors_file_metadata, source.model, revision=source.revision)
    parts = _parts(source, main, mtp) if source.cached(main) or not main.endswith(INDEX) else []
    if absent := sorted(set(parts) - source.names()):
        raise source.lacks(_lack(source, absent[0], main))
    try:
        with ThreadPoolExecutor(8) as threads:
            headers = list(threads.map(read_header, parts))
    except Exception as error:  # offline, or a mirror without range requests. The loader checks in any case
        logger.debug("Can't read the tensors' shapes from the hub: %s", error)
        return None
    shapes = {name: tuple(tensor.shape) for header in headers for name, tensor in header.tensors.items()}
    dtypes = {name: str(tensor.dtype) for header in headers for name, tensor in header.tensors.items()}
    return StoredTensors(shapes, dtypes, spec.names.prefix) if shapes else None


def _parts(source: ModelSource, main: str, mtp: bool) -> list[str]:
    if not main.endswith(INDEX):
        return [main]
    shards = read_json(_required(source, main, "config.json")).get("weight_map")
    if not (shards and isinstance(shards, dict)):
        raise ConfigError(f"The {main} of '{source.model}' has no weight_map. Download or save the model again.")
    if mtp and (own := {tensor: name for tensor, name in shards.items() if MTP in tensor}):
        shards = own
    # Not for the other families: their identities cover every shard.
    elif source.settings("config.json").get("model_type") in (*WRAPPERS, *HYBRIDS):
        shards = {tensor: name for tensor, name in shards.items() if not OTHER_PARTS.match(tensor)}
    return sorted({_inside(name, source) for name in shards.values()})


def _cached(source: ModelSource, main: str, mtp: bool) -> list[Path] | None:
    """All of these weights' files, if none has to be downloaded."""
    paths = [source.cached(name) for name in _parts(source, main, mtp)] if source.cached(main) else [None]
    return list(filter(None, paths)) if all(paths) else None


def _required(source: ModelSource, name: str, listed_in: str) -> Path:
    if path := source.file(name):
        return path
    raise ConfigError(_lack(source, name, "config.json" if name == listed_in else listed_in))


def _lack(source: ModelSource, name: str, listed_in: str) -> str:
    return f"'{source.model}' lacks {name}, which {listed_in} lists. Download or copy the model again."


def _inside(name: object, source: ModelSource) -> str:
    if not isinstance(name, str) or PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise ConfigError(f"'{source.model}' names the weight file {name!r}, outside its folder. Save the model again.")
    return name
