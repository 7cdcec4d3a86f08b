"""Fills one rank's matrices and norms, a slice at a time."""

import logging
import zlib
from dataclasses import replace

import torch
from torch import Tensor
from tqdm import tqdm

from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.checkpoint import Checkpoint
from kvferry.engine.loading.resolved import ResolvedConfig
from kvferry.engine.loading.weight_files import weight_files
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import MatrixSource, NormSource, Piece
from kvferry.engine.models.spec import ModelSpec
from kvferry.engine.models.weights import WeightMap, Weights
from kvferry.kernels.contract import Backend, Matrix, QuantizingBackend, StaticBackend
from kvferry.kernels.operands import Norm

SLICE_ELEMENTS = 1 << 20

logger = logging.getLogger(__name__)


class RandomWeights:
    """Stands in for a checkpoint. A weight depends on the seed and its place alone, so all TP sizes agree."""

    POOL = (1 << 22) + 15  # a prime

    def __init__(self, seed: int, device: torch.device, dtype: torch.dtype, norm_weight: float) -> None:
        pool = torch.randn(self.POOL, generator=torch.Generator().manual_seed(seed)) * 0.02
        self._pool = pool.to(device, dtype).repeat(2)
        self._norm_weight = norm_weight

    def read(self, name: str, rows: range, columns: range | None = None) -> Tensor:
        if columns is None:
            return self._pool.new_full((len(rows),), self._norm_weight if name.endswith(".weight") else 0.0)
        numbers = torch.arange(rows.start, rows.stop, device=self._pool.device) + zlib.crc32(name.encode()) % self.POOL
        starts = (numbers * numbers % self.POOL * 48271 + numbers + columns.start) % self.POOL
        return self._pool.unfold(0, len(columns), 1).index_select(0, starts)


Reader = Checkpoint | RandomWeights


def load_weights(resolved: ResolvedConfig, shard: Shard, backend: Backend) -> Weights:
    spec, settings = resolved.spec, resolved.settings
    # A static back end would compile each operation.
    staging = torch.device("cpu") if isinstance(backend, StaticBackend) else backend.device
    reader: Reader
    if settings.load_format == "dummy":
        reader = RandomWeights(settings.seed or 0, staging, resolved.dtype, 1 - spec.norm_offset)
    else:
        reader = Checkpoint(weight_files(resolved.source, settings.load_format == "auto"), spec.names.prefix)
        spec = reader.tensors.fit(spec, resolved.source.model)
        if spec.tied_head != resolved.spec.tied_head:
            spec = _tied_if_equal(spec, reader, quiet=shard.rank > 0)
        if shard.rank == 0:
            reader.tensors.warn_of_unused(spec, resolved.source.model)
    weights = WeightMap(spec, shard)

    def load_norm(source: NormSource) -> Norm:
        def vector(kind: str) -> Tensor:
            return reader.read(f"{source.module}.{kind}", range(source.width)).to(staging, torch.float32)

        bias = vector("bias").to(backend.device) if source.bias else None
        return Norm((vector("weight") + spec.norm_offset).to(backend.device), spec.norm_eps, spec.layer_norm, bias)

    def new_matrix(key: str, source: MatrixSource) -> Matrix:
        shape = (source.outputs, source.inputs, resolved.dtype, source.gated)
        if not settings.weight_bits:
            return backend.new_matrix(*shape)
        if not isinstance(backend, QuantizingBackend):
            raise ConfigError(f"The back end '{backend.name}' has no quantized weights. Remove quantization.")
        return backend.new_quantized_matrix(*shape, weights.bits_of(key, settings.weight_bits))

    sources = tqdm(weights.matrices.items(), "Loading weights", unit="matrix", delay=1, disable=shard.rank > 0)
    matrices = {key: _filled(new_matrix(key, source), reader, source) for key, source in sources}
    return Weights(matrices, {key: load_norm(source) for key, source in weights.norms.items()})


def _tied_if_equal(spec: ModelSpec, checkpoint: Checkpoint, quiet: bool) -> ModelSpec:
    """The config ties the head, but the checkpoint stores one. Like transformers, believe the checkpoint."""
    if checkpoint.are_equal(f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"):
        return replace(spec, tied_head=True)
    if not quiet:
        logger.warning("config.json has tie_word_embeddings, but the checkpoint stores a different head. Using that.")
    return spec


def _filled(matrix: Matrix, reader: Reader, source: MatrixSource) -> Matrix:
    first = 0
    for number, piece in enumerate(source.pieces):
        part, height = number if source.gated else 0, max(1, SLICE_ELEMENTS // source.inputs)
        for start in range(0, len(piece.rows), height):
            matrix.fill(first + start, _read(reader, piece, piece.rows[start : start + height]), part)
        if piece.bias:
            matrix.fill_bias(first, reader.read(f"{piece.module}.bias", piece.rows), part)
        first += 0 if source.gated else len(piece.rows)
    return matrix


def _read(reader: Reader, piece: Piece, rows: range) -> Tensor:
    name = f"{piece.module}.weight"
    data = reader.read(name, piece.columns, rows).T if piece.transposed else reader.read(name, rows, piece.columns)
    for lines, given, kept in zip((data, data.T), (rows, piece.columns), piece.kept or (), strict=False):
        lines[: max(0, kept.start - given.start)] = 0
        lines[max(0, kept.stop - given.start) :] = 0
    return data
