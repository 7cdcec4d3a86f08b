"""Where in a checkpoint a rank's matrices, norms and vectors come from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from kvferry.engine.models.shard import Shard, Span

Shape = tuple[int, ...]
Role = Literal["layer", "head", "table"]  # a head is any product outside the layers, and a table is looked up in
NEVER_QUANTIZED = 16  # as `least_bits`


@dataclass(frozen=True)
class Piece:
    """A rectangle of one [outputs, inputs] weight."""

    tensor: str
    shape: tuple[int, int]
    rows: range
    columns: range
    bias: str | None = None  # its tensor
    transposed: bool = False
    kept: tuple[range, range] | None = None  # rows and columns; any others are loaded as zeros
    stacked: tuple[int, int] | None = None  # its place among the weights that one tensor holds, and their number

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        stack = self.stacked[1:] if self.stacked else ()
        yield self.tensor, (*stack, *(self.shape[::-1] if self.transposed else self.shape))
        if self.bias:
            yield self.bias, (*stack, self.shape[0])


@dataclass(frozen=True)
class MatrixSource:
    pieces: tuple[Piece, ...]  # one below the other, or else the two parts of a gated matrix
    gated: bool = False
    least_bits: int = 4  # when the model is quantized
    role: Role = "layer"

    @property
    def outputs(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces) // (1 + self.gated)

    @property
    def inputs(self) -> int:
        return len(self.pieces[0].columns)

    @property
    def size(self) -> int:
        return self.outputs * (1 + self.gated) * self.inputs

    @property
    def parameters(self) -> int:
        return self.size + sum(len(piece.rows) for piece in self.pieces if piece.bias)

    def bits(self, asked: int | None) -> int | None:
        """What it is quantized to, if at all."""
        return max(asked, self.least_bits) if asked and self.least_bits < NEVER_QUANTIZED else None

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        for piece in self.pieces:
            yield from piece.tensors()


@dataclass(frozen=True)
class StackSource:
    """A matrix for each expert."""

    matrices: tuple[MatrixSource, ...]
    active: int  # how many of them a token uses

    @property
    def parameters(self) -> int:
        return len(self.matrices) * self.matrices[0].parameters

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        for matrix in self.matrices:
            yield from matrix.tensors()


@dataclass(frozen=True)
class NormSource:
    module: str
    width: int
    bias: bool

    @property
    def parameters(self) -> int:
        return self.width * (1 + self.bias)

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        for kind in ("weight", "bias")[: 1 + self.bias]:
            yield f"{self.module}.{kind}", (self.width,)


@dataclass(frozen=True)
class VectorSource:
    """Runs of a small tensor's first dimension, joined and kept in float32."""

    tensor: str
    shape: Shape
    runs: tuple[range, ...]
    dummy: float = 1.0  # its value among random weights, if it has one dimension

    @property
    def parameters(self) -> int:
        return sum(map(len, self.runs)) * (self.shape[-1] if len(self.shape) > 1 else 1)

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        yield self.tensor, self.shape


Source = MatrixSource | StackSource | NormSource | VectorSource


def prefixed(prefix: str, sources: dict[str, Source]) -> dict[str, Source]:
    return {prefix + key: source for key, source in sources.items()}


@dataclass(frozen=True)
class LayerSources:
    """Names one rank's share of the modules of one layer."""

    prefix: str
    hidden_size: int
    shard: Shard
    transposed: bool
    norm_bias: bool
    stored_shape: Callable[[str], Shape | None]  # of a checkpoint's tensor, where that is known

    def column_parallel(self, module: str, outputs: int, rows: range, bias: bool = False) -> Piece:
        """Some outputs of a matrix that reads the hidden state."""
        return self._piece(module, (outputs, self.hidden_size), rows, range(self.hidden_size), bias)

    def row_parallel(self, module: str, inputs: int, span: Span, bias: bool = False) -> MatrixSource:
        """Some inputs of a matrix that writes the hidden state. The ranks' results are summed, so one adds the bias."""
        shape, rows, bias = (self.hidden_size, inputs), range(self.hidden_size), bias and self.shard.rank == 0
        return MatrixSource((self._piece(module, shape, rows, span.held, bias, kept=(rows, span.own)),))

    def whole(self, module: str, outputs: int, inputs: int, least_bits: int, bias: bool = False) -> MatrixSource:
        """A small matrix that every rank holds."""
        piece = self._piece(module, (outputs, inputs), range(outputs), range(inputs), bias)
        return MatrixSource((piece,), least_bits=least_bits)

    def norm(self, module: str, width: int | None = None) -> NormSource:
        return NormSource(self.prefix + module, width or self.hidden_size, self.norm_bias)

    def vector(self, tensor: str, width: int, run: range | None = None, dummy: float = 1.0) -> VectorSource:
        return VectorSource(self.prefix + tensor, (width,), (run or range(width),), dummy)

    def _piece(
        self,
        module: str,
        shape: tuple[int, int],
        rows: range,
        columns: range,
        bias: bool,
        kept: tuple[range, range] | None = None,
    ) -> Piece:
        name = self.prefix + module
        return Piece(f"{name}.weight", shape, rows, columns, f"{name}.bias" if bias else None, self.transposed, kept)
