"""Makes a back end's matrices, packed where the checkpoint's are, and fills them a slice at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.checkpoint import Checkpoint
from kvferry.engine.loading.columns import Columns
from kvferry.engine.loading.readers import Reader, open_floats
from kvferry.engine.loading.schemes.base import Scheme
from kvferry.engine.loading.schemes.rounded import FP8_ON_LOAD, RoundedRandom
from kvferry.engine.loading.storage import Storage
from kvferry.engine.models.sources import MatrixSource, Piece, StackSource
from kvferry.kernels.contract import Backend, Matrix, MatrixStack, PackedShape, QuantizingBackend, SplitMatrix
from kvferry.kernels.packed import dequantize, in_input_order
from kvferry.kernels.packing import Use

SLICE_ELEMENTS = 1 << 20


class StoredPiece(NamedTuple):
    piece: Piece
    scheme: Scheme | None = None
    columns: Columns | None = None

    def agrees(self, other: "StoredPiece") -> bool:
        if self.columns and other.columns:
            return self.columns.agrees(other.columns)
        return not self.columns and not other.columns


@dataclass
class MatrixLoader:
    backend: Backend
    reader: Reader
    storage: Storage
    dtype: torch.dtype
    staging: torch.device  # where codes are unpacked
    bits: int | None  # of `quantization: int8` or `int4`
    may_pack: bool
    widened: list[Piece] = field(default_factory=list)

    def matrix(self, source: MatrixSource, uses: tuple[Use, ...]) -> Matrix:
        runs: list[list[StoredPiece]] = []
        for each in self._stored(source):
            if runs and runs[-1][0].agrees(each):
                runs[-1].append(each)
            else:
                runs.append([each])
        if len(runs) == 1 or not any(self._keeps(run[0], uses) for run in runs):
            return self._whole(source, [each for run in runs for each in run], uses)
        parts = [replace(source, pieces=tuple(each.piece for each in run), gated=False) for run in runs]
        matrices = [self._whole(part, run, uses) for part, run in zip(parts, runs, strict=True)]
        return SplitMatrix(matrices, tuple(map(len, runs)), source.gated)

    def stack(self, source: StackSource) -> MatrixStack:
        first, experts = source.matrices[0], [self._stored(matrix) for matrix in source.matrices]
        columns = [each.columns for pieces in experts for each in pieces]
        alike = len({each and each.held for each in columns}) == 1 and all(one[0].agrees(one[-1]) for one in experts)
        count, shape = None, (first.outputs, first.inputs, self.dtype, first.gated)
        if alike and columns[0] and self._keeps(experts[0][0], ("experts",)):
            count = max(each.width for each in columns if each)
            stack = self.backend.new_packed_stack(len(experts), PackedShape(*shape, columns[0].held, count))
        else:
            stack = self.backend.new_matrix_stack(len(experts), *shape, first.bits(self.bits))
        for matrix, pieces in zip(stack.matrices, experts, strict=True):
            self._fill(matrix, pieces, count)
        return stack

    def _whole(self, source: MatrixSource, pieces: list[StoredPiece], uses: tuple[Use, ...]) -> Matrix:
        shape, count, first = (source.outputs, source.inputs, self.dtype, source.gated), None, pieces[0]
        if first.columns and self._keeps(first, uses):
            count = first.columns.width
            matrix = self.backend.new_packed_matrix(PackedShape(*shape, first.columns.held, count))
        elif (bits := source.bits(self.bits)) and isinstance(self.backend, QuantizingBackend):
            matrix = self.backend.new_quantized_matrix(*shape, bits)
        else:
            matrix = self.backend.new_matrix(*shape)
        self._fill(matrix, pieces, count)
        return matrix

    def _keeps(self, stored: StoredPiece, uses: tuple[Use, ...]) -> bool:
        if not (self.may_pack and stored.columns) or ("embed" in uses and stored.columns.held.ordered):
            return False
        return all(self.backend.keeps_packed(stored.columns.held, self.dtype, use) for use in uses)

    def _stored(self, source: MatrixSource) -> list[StoredPiece]:
        pieces = []
        for piece in source.pieces:
            scheme = self.storage.scheme(piece, source)
            if scheme and scheme != FP8_ON_LOAD and not isinstance(self.reader, Checkpoint):
                scheme = RoundedRandom(scheme.packing)
            columns = Columns.of(scheme.packing, piece, self._group_of_input(scheme, piece)) if scheme else None
            pieces.append(StoredPiece(piece, scheme, columns))
        return pieces

    def _group_of_input(self, scheme: Scheme, piece: Piece) -> Tensor | None:
        name, packing, inputs = scheme.order_name(piece.tensor), scheme.packing, piece.shape[1]
        if not (name and packing.group and isinstance(self.reader, Checkpoint) and self.reader.tensors.shape(name)):
            return None
        groups = self.reader.read_stored(name, inputs, range(1))[0].long()
        if not packing.ordered and not torch.equal(groups, torch.arange(inputs) // packing.group):
            raise ConfigError(
                f"{name} holds an activation order, but config.json says that there is none. "
                "Correct its desc_act or actorder."
            )
        if groups.min() < 0 or groups.max() >= packing.groups(inputs):
            raise ConfigError(f"{name} names groups that have no scales. Download or save the model again.")
        return groups

    def _fill(self, matrix: Matrix, pieces: Sequence[StoredPiece], count: int | None) -> None:
        """`count` is the columns of a packed matrix."""
        first = 0
        for number, (piece, scheme, columns) in enumerate(pieces):
            part, height = number if matrix.gated else 0, max(1, SLICE_ELEMENTS // matrix.inputs)
            slices = [slice(start, start + height) for start in range(0, len(piece.rows), height)]
            if not (scheme and columns):
                read_floats = open_floats(self.reader, piece)
                for some in slices:
                    matrix.fill(first + some.start, _own_part(read_floats(some), piece, some), part)
            elif count is None:
                self.widened.append(piece)
                read, order = scheme.open(self.reader, piece, self.staging), columns.inputs
                order = None if order is None else order.to(self.staging)
                for some in slices:
                    weights = in_input_order(
                        dequantize(columns.arrange(read(some)), columns.held), order, matrix.inputs
                    )
                    matrix.fill(first + some.start, _own_part(weights, piece, some), part)
            else:
                read, columns = scheme.open(self.reader, piece, self.staging), columns.padded_to(count)
                if number == 0 and (order := columns.inputs) is not None:
                    matrix.fill_order(order)
                for some in slices:
                    matrix.fill_packed(first + some.start, columns.arrange(read(some)), part)
            if piece.bias:
                matrix.fill_bias(first, self._bias(piece, piece.bias), part)
            first += 0 if matrix.gated else len(piece.rows)

    def _bias(self, piece: Piece, name: str) -> Tensor:
        if piece.stacked:
            return self.reader.read(name, range(piece.stacked[0], piece.stacked[0] + 1), piece.rows)[0]
        return self.reader.read(name, piece.rows)


def _own_part(weights: Tensor, piece: Piece, some: slice) -> Tensor:
    """With zeros for what a rank holds only so that all ranks hold as much."""
    for lines, given, kept in zip(
        (weights, weights.T), (piece.rows[some], piece.columns), piece.kept or (), strict=False
    ):
        lines[: max(0, kept.start - given.start)] = 0
        lines[max(0, kept.stop - given.start) :] = 0
    return weights
