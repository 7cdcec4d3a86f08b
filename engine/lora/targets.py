"""Which of a rank's matrices take adapters, and which part of a module's factors belongs to each."""

from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from kvferry.engine.lora.peft import BaseModules, plain_name
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import MatrixSource, Piece
from kvferry.engine.models.spec import ModelSpec
from kvferry.engine.models.weights import WeightMap
from kvferry.engine.settings import EngineSettings
from kvferry.kernels.adapters import AdapterShape, LowRank
from kvferry.kernels.contract import Matrix, SplitMatrix

NOT_ADAPTED = (".router", ".table")  # transformers has no linear module for these


class Segment(NamedTuple):
    """Neighbouring outputs of a matrix that come from one module."""

    module: str  # its `plain_name`
    pieces: tuple[Piece, ...]

    @property
    def outputs(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces)

    def share(self, whole: LowRank) -> LowRank:
        """A copy of this rank's part. Where the ranks split the inputs, their updates add up as their products do."""
        rows = [row for piece in self.pieces for row in piece.rows]
        columns = self.pieces[0].columns
        return LowRank(whole.a[:, columns.start : columns.stop].clone(), whole.b[rows], whole.scale)


def adapted_sources(spec: ModelSpec, shard: Shard) -> dict[str, MatrixSource]:
    """The matrices within the layers, by their keys. Routed experts take no adapters."""
    matrices = WeightMap(spec, shard).matrices.items()
    return {key: source for key, source in matrices if key[0].isdigit() and not key.endswith(NOT_ADAPTED)}


def segments_of(source: MatrixSource) -> list[Segment]:
    def module(piece: Piece) -> str:
        return plain_name(piece.tensor.removesuffix(".weight"))

    if source.gated:
        return [Segment(module(piece), (piece,)) for piece in source.pieces]
    return [Segment(name, tuple(pieces)) for name, pieces in groupby(source.pieces, module)]


def parts_of(matrix: Matrix, source: MatrixSource) -> list[tuple[Matrix, list[Segment]]]:
    """The matrix itself, unless a checkpoint's quantization has split it."""
    if not isinstance(matrix, SplitMatrix):
        return [(matrix, segments_of(source))]
    spans = pairwise(accumulate(matrix.pieces, initial=0))
    sources = (MatrixSource(source.pieces[first:end]) for first, end in spans)
    return list(zip(matrix.parts, map(segments_of, sources), strict=True))


def shape_of(segments: list[Segment], settings: EngineSettings) -> AdapterShape:
    outputs, inputs = tuple(segment.outputs for segment in segments), len(segments[0].pieces[0].columns)
    return AdapterShape(settings.max_loras, settings.max_lora_rank, outputs, inputs)


def slot_parameters(spec: ModelSpec, shard: Shard, settings: EngineSettings) -> int:
    """How many numbers all of a rank's slots hold."""
    sources = adapted_sources(spec, shard).values() if settings.enable_lora else ()
    return sum(shape_of(segments_of(source), settings).size for source in sources)


def base_modules(model: str, spec: ModelSpec, settings: EngineSettings) -> BaseModules:
    segments = (segment for source in adapted_sources(spec, Shard()).values() for segment in segments_of(source))
    return BaseModules(model, {each.module: each.pieces[0].shape for each in segments}, settings.max_lora_rank)
