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
from kvferry.engine.models.layers.part import Weights
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import MatrixSource, NormSource, Piece, StackSource, VectorSource
from kvferry.engine.models.spec import ModelSpec
from kvferry.engine.models.weights import WeightMap
from kvferry.kernels.contract import Backend, Matrix, MatrixStack, QuantizingBackend, StaticBackend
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
        numbers = (
            torch.arange(rows.start, rows.stop, rows.step, device=self._pool.device)
            + zlib.crc32(name.encode()) % self.POOL
        )
        starts = (numbers * numbers % self.POOL * 48271 + numbers + columns.start) % self.POOL
        windows = self._pool.unfold(0, len(columns) * columns.step, 1)[:, :: columns.step]
        return windows.index_select(0, starts)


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
    if settings.weight_bits and not isinstance(backend, QuantizingBackend):
        raise ConfigError(f"The back end '{backend.name}' has no quantized weights. Remove quantization.")
    weight_map = (
        WeightMap(spec, shard, reader.tensors.shape) if isinstance(reader, Checkpoint) else WeightMap(spec, shard)
    )

    def load_norm(source: NormSource) -> Norm:
        def vector(kind: str) -> Tensor:
            return reader.read(f"{source.module}.{kind}", range(source.width)).to(staging, torch.float32)

        bias = vector("bias").to(backend.device) if source.bias else None
        return Norm((vector("weight") + spec.norm_offset).to(backend.device), spec.norm_eps, spec.layer_norm, bias)

    def load_matrix(source: MatrixSource) -> Matrix:
        shape, bits = (source.outputs, source.inputs, resolved.dtype, source.gated), source.bits(settings.weight_bits)
        if bits and isinstance(backend, QuantizingBackend):
            return _filled(backend.new_quantized_matrix(*shape, bits), reader, source)
        return _filled(backend.new_matrix(*shape), reader, source)

    def load_stack(source: StackSource) -> MatrixStack:
        first = source.matrices[0]
        shape = (first.outputs, first.inputs, resolved.dtype, first.gated)
        stack = backend.new_matrix_stack(len(source.matrices), *shape, first.bits(settings.weight_bits))
        for matrix, each in zip(stack.matrices, source.matrices, strict=True):
            _filled(matrix, reader, each)
        return stack

    weights = Weights({}, {}, {}, {})
    for key, source in tqdm(
        weight_map.sources.items(), "Loading weights", unit="tensor", delay=1, disable=shard.rank > 0
    ):
        match source:
            case MatrixSource():
                weights.matrices[key] = load_matrix(source)
            case StackSource():
                weights.stacks[key] = load_stack(source)
            case NormSource():
                weights.norms[key] = load_norm(source)
            case VectorSource():
                weights.vectors[key] = _vector(reader, source)
    return weights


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


def _filled(matrix: Matrix, reader: Reader, source: MatrixSource) -> Matrix:
    first = 0
    for number, piece in enumerate(source.pieces):
        part, height = number if source.gated else 0, max(1, SLICE_ELEMENTS // source.inputs)
        # Each slice of a transposed weight takes a read for each input, and an expert is small enough to hold whole.
        whole = _read(reader, piece, piece.rows) if piece.transposed and piece.stacked else None
        for start in range(0, len(piece.rows), height):
            some = slice(start, start + height)
            matrix.fill(first + start, _read(reader, piece, piece.rows[some]) if whole is None else whole[some], part)
        if piece.bias and piece.stacked:
            place = piece.stacked[0]
            matrix.fill_bias(first, reader.read(piece.bias, range(place, place + 1), piece.rows)[0], part)
        elif piece.bias:
            matrix.fill_bias(first, reader.read(piece.bias, piece.rows), part)
        first += 0 if source.gated else len(piece.rows)
    return matrix


def _read(reader: Reader, piece: Piece, rows: range) -> Tensor:
    down, across = (piece.columns, rows) if piece.transposed else (rows, piece.columns)
    above = piece.stacked[0] * piece.shape[piece.transposed] if piece.stacked else 0
    data = reader.read(piece.tensor, range(above + down.start, above + down.stop, down.step), across)
    data = data.T if piece.transposed else data
    for lines, given, kept in zip((data, data.T), (rows, piece.columns), piece.kept or (), strict=False):
        lines[: max(0, kept.start - given.start)] = 0
        lines[max(0, kept.stop - given.start) :] = 0
    return data
