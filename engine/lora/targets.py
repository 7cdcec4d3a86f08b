"""Which of a rank's matrices take adapters, and which part of a module's factors belongs to each."""

from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from kvferry.engine.lora.peft import BaseModules, plain_name
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import MatrixSource, Piece
from kvferry.engine.models.spec import ModelSpec
from kvferry.engine.models.weights import WeightMap
from kvferry.engine.settings import EngineSettings
from kvferry.kernels.adapters import AdapterShape, LowRank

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
        return LowRank(_columns(whole.a, self.pieces[0].columns), whole.b[rows], whole.scale)


def segments_of(spec: ModelSpec, shard: Shard) -> dict[str, list[Segment]]:
    """By the key of each matrix within the layers. Routed experts take no adapters."""
    matrices = WeightMap(spec, shard).matrices.items()
    return {key: _segments(source) for key, source in matrices if key[0].isdigit() and not key.endswith(NOT_ADAPTED)}


def shape_of(segments: list[Segment], settings: EngineSettings) -> AdapterShape:
    outputs, inputs = tuple(segment.outputs for segment in segments), len(segments[0].pieces[0].columns)
    return AdapterShape(settings.max_loras, settings.max_lora_rank, outputs, inputs)


def slot_parameters(spec: ModelSpec, shard: Shard, settings: EngineSettings) -> int:
    """How many numbers all of a rank's slots hold."""
    matrices = segments_of(spec, shard).values() if settings.enable_lora else ()
    return sum(shape_of(segments, settings).size for segments in matrices)


def base_modules(model: str, spec: ModelSpec, settings: EngineSettings) -> BaseModules:
    segments = (segment for matrix in segments_of(spec, Shard()).values() for segment in matrix)
    return BaseModules(model, {each.module: each.pieces[0].shape for each in segments}, settings.max_lora_rank)


def _segments(source: MatrixSource) -> list[Segment]:
    def module(piece: Piece) -> str:
        return plain_name(piece.tensor.removesuffix(".weight"))

    if source.gated:
        return [Segment(module(piece), (piece,)) for piece in source.pieces]
    return [Segment(name, tuple(pieces)) for name, pieces in groupby(source.pieces, module)]


def _columns(matrix: Tensor, columns: range) -> Tensor:
    return matrix[:, columns.start : columns.stop].clone()
