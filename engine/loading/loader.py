"""Fills one rank's matrices and norms, a slice at a time."""

import logging
from dataclasses import replace

import torch
from torch import Tensor
from tqdm import tqdm

from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.checkpoint import Checkpoint
from kvferry.engine.loading.footprint import uses_of
from kvferry.engine.loading.matrices import MatrixLoader
from kvferry.engine.loading.readers import RandomWeights, Reader
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.loading.weight_files import weight_files
from kvferry.engine.models.layers.part import Weights
from kvferry.engine.models.mtp import MtpSpec
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import MatrixSource, NormSource, Piece, StackSource, VectorSource
from kvferry.engine.models.spec import ModelSpec
from kvferry.engine.sizes import format_size
from kvferry.kernels.contract import Backend, QuantizingBackend, StaticBackend
from kvferry.kernels.operands import Norm

logger = logging.getLogger(__name__)


def load_weights(resolved: ResolvedConfig, shard: Shard, backend: Backend) -> Weights:
    spec, settings = resolved.spec, resolved.settings
    # A static back end would compile each operation.
    staging = torch.device("cpu") if isinstance(backend, StaticBackend) else backend.device
    reader: Reader
    if settings.load_format == "dummy":
        reader = RandomWeights(settings.seed or 0, staging, resolved.dtype, 1 - spec.norm_offset)
        storage = resolved.storage(None)
    else:
        mtp = isinstance(spec, MtpSpec)
        reader = Checkpoint(weight_files(resolved.source, settings.load_format == "auto", mtp), spec.names.prefix)
        storage = resolved.storage(reader.tensors)
        spec = storage.fit(spec)
        if spec.tied_head != resolved.spec.tied_head and not storage.has_own_head(spec):
            spec = _tied_if_equal(spec, reader, quiet=shard.rank > 0)
        if shard.rank == 0 and not mtp:
            storage.warn_of_unused(spec)
    if settings.weight_bits and not isinstance(backend, QuantizingBackend):
        raise ConfigError(f"The back end '{backend.name}' has no quantized weights. Remove quantization.")
    weight_map = storage.weight_map(spec, shard)
    loader = MatrixLoader(backend, reader, storage, resolved.dtype, staging, settings.weight_bits, resolved.may_pack)

    def load_norm(source: NormSource) -> Norm:
        def vector(kind: str) -> Tensor:
            return reader.read(f"{source.module}.{kind}", range(source.width)).to(staging, torch.float32)

        bias = vector("bias").to(backend.device) if source.bias else None
        return Norm((vector("weight") + spec.norm_offset).to(backend.device), spec.norm_eps, spec.layer_norm, bias)

    weights = Weights({}, {}, {}, {})
    for key, source in tqdm(
        weight_map.sources.items(), "Loading weights", unit="tensor", delay=1, disable=shard.rank > 0
    ):
        match source:
            case MatrixSource():
                weights.matrices[key] = loader.matrix(source, uses_of(source, spec.tied_head and key == "embedding"))
            case StackSource():
                weights.stacks[key] = loader.stack(source)
            case NormSource():
                weights.norms[key] = load_norm(source)
            case VectorSource():
                weights.vectors[key] = _vector(reader, source)
    if loader.widened and shard.rank == 0:
        _warn_of_widening(loader.widened, backend.name, resolved.dtype)
    return weights


def _warn_of_widening(pieces: list[Piece], backend: str, dtype: torch.dtype) -> None:
    size = sum(len(piece.rows) * len(piece.columns) for piece in pieces) * dtype.itemsize
    logger.warning(
        "The back end '%s' can't keep %d quantized weight(s) packed, such as %s. They are widened to %s, and take %s.",
        *(backend, len({piece.tensor for piece in pieces}), pieces[0].tensor),
        *(str(dtype).removeprefix("torch."), format_size(size)),
    )


def _tied_if_equal(spec: ModelSpec, checkpoint: Checkpoint, quiet: bool) -> ModelSpec:
    """The config ties the head, but the checkpoint stores one. Like transformers, believe the checkpoint."""
    if checkpoint.are_equal(f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"):
        return replace(spec, tied_head=True)
    if not quiet:
        logger.warning("config.json has tie_word_embeddings, but the checkpoint stores a different head. Using that.")
    return spec


def _vector(reader: Reader, source: VectorSource) -> Tensor:
    columns = range(source.shape[-1]) if len(source.shape) > 1 else None
    if columns is None and isinstance(reader, RandomWeights):
        return torch.full((source.parameters,), source.dummy)
    return torch.cat([reader.read(source.tensor, run, columns) for run in source.runs]).to("cpu", torch.float32)
