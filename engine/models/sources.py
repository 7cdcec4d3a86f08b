"""Where in a checkpoint a rank's matrices and norms come from."""

from dataclasses import dataclass

from kvferry.engine.models.shard import Shard, Span


@dataclass(frozen=True)
class Piece:
    """A rectangle of one module's [outputs, inputs] weight."""

    module: str
    shape: tuple[int, int]
    rows: range
    columns: range
    bias: bool = False
    transposed: bool = False
    kept: tuple[range, range] | None = None  # rows and columns; any others are loaded as zeros


@dataclass(frozen=True)
class MatrixSource:
    pieces: tuple[Piece, ...]  # one below the other, or else the two parts of a gated matrix
    gated: bool = False

    @property
    def outputs(self) -> int:
        return sum(len(piece.rows) for piece in self.pieces) // (1 + self.gated)

    @property
    def inputs(self) -> int:
        return len(self.pieces[0].columns)

    @property
    def size(self) -> int:
        return self.outputs * (1 + self.gated) * self.inputs


@dataclass(frozen=True)
class NormSource:
    module: str
    width: int
    bias: bool


@dataclass(frozen=True)
class LayerSources:
    """Names one rank's share of the modules of one layer."""

    prefix: str
    hidden_size: int
    shard: Shard
    transposed: bool
    norm_bias: bool

    def column_parallel(self, module: str, outputs: int, span: Span, bias: bool) -> Piece:
        """Some outputs of a matrix that reads the hidden state."""
        shape = (outputs, self.hidden_size)
        return Piece(self.prefix + module, shape, span.held, range(self.hidden_size), bias, self.transposed)

    def row_parallel(self, module: str, inputs: int, span: Span, bias: bool) -> MatrixSource:
        """Some inputs of a matrix that writes the hidden state. The ranks' results are summed, so one adds the bias."""
        shape, rows, bias = (self.hidden_size, inputs), range(self.hidden_size), bias and self.shard.rank == 0
        piece = Piece(self.prefix + module, shape, rows, span.held, bias, self.transposed, kept=(rows, span.own))
        return MatrixSource((piece,))

    def norm(self, module: str, width: int | None = None) -> NormSource:
        return NormSource(self.prefix + module, width or self.hidden_size, self.norm_bias)
