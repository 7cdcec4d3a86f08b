"""Maps a checkpoint's tensors to the matrices and norms of one rank. This is the only place that knows of sharding."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvferry.engine.models.shard import Shard
from kvferry.engine.models.spec import ModelSpec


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

    @classmethod
    def whole(cls, module: str, outputs: int, inputs: int, bias: bool = False, transposed: bool = False) -> "Piece":
        return cls(module, (outputs, inputs), range(outputs), range(inputs), bias, transposed)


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


class WeightMap:
    """Keys are the decoder's names: `embedding`, or `3.qkv` within a layer."""

    def __init__(self, spec: ModelSpec, shard: Shard) -> None:
        self.spec, self.shard = spec, shard
        self.matrices: dict[str, MatrixSource] = {}
        self.norms: dict[str, NormSource] = {}
        names, hidden, width = spec.names, spec.hidden_size, spec.embedding_size or spec.hidden_size
        for key, module in (("embedding", names.embedding), ("head", None if spec.tied_head else names.head)):
            if module:
                whole, kept = Piece.whole(module, spec.vocab_size, width), (shard.own.vocabulary, range(width))
                self._add(key, replace(whole, rows=shard.vocabulary, kept=kept))
        for key, module, shape in (
            ("positions", names.positions, (spec.context + spec.position_offset, hidden)),
            ("project_in", names.project_in, (hidden, width)),
            ("project_out", names.project_out, (width, hidden)),
        ):
            if module:
                self._add(key, Piece.whole(module, *shape))
        if names.final_norm:
            self.norms["final_norm"] = NormSource(names.final_norm, hidden, spec.layer_norm)
        for layer in range(spec.layers):
            self._add_layer(layer)

    @property
    def parameters(self) -> int:
        pieces = (piece for matrix in self.matrices.values() for piece in matrix.pieces)
        in_matrices = sum(len(piece.rows) * (len(piece.columns) + piece.bias) for piece in pieces)
        return in_matrices + sum(norm.width * (1 + norm.bias) for norm in self.norms.values())

    @staticmethod
    def bits_of(key: str, asked: int) -> int:
        """The matrices outside the layers keep 8 bits: an error in them reaches the logits undiluted."""
        return asked if key[0].isdigit() else max(asked, 8)

    def expected_tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for matrix in self.matrices.values():
            for piece in matrix.pieces:
                yield f"{piece.module}.weight", piece.shape[::-1] if piece.transposed else piece.shape
                if piece.bias:
                    yield f"{piece.module}.bias", piece.shape[:1]
        for norm in self.norms.values():
            for kind in ("weight", "bias")[: 1 + norm.bias]:
                yield f"{norm.module}.{kind}", (norm.width,)

    def _add(self, key: str, *pieces: Piece, gated: bool = False) -> None:
        self.matrices[key] = MatrixSource(pieces, gated)

    def _add_layer(self, layer: int) -> None:
        spec, shard, names = self.spec, self.shard, self.spec.names
        prefix, hidden, dim = names.layer.format(layer), spec.hidden_size, spec.head_dim

        def split_outputs(module: str, outputs: int, rows: range, bias: bool) -> Piece:
            return replace(Piece.whole(prefix + module, outputs, hidden, bias, names.transposed), rows=rows)

        def split_inputs(module: str, inputs: int, columns: range, own: range, bias: bool) -> Piece:
            # The ranks' results are summed, so only one adds the bias.
            whole = Piece.whole(prefix + module, hidden, inputs, bias and shard.rank == 0, names.transposed)
            return replace(whole, columns=columns, kept=(whole.rows, own))

        def channels(heads: range, before: int = 0) -> range:
            return range((before + heads.start) * dim, (before + heads.stop) * dim)

        fused, all_heads = names.query == names.key, spec.heads + 2 * spec.kv_heads
        qkv = [
            split_outputs(module, (all_heads if fused else heads) * dim, channels(own, before * fused), spec.qkv_bias)
            for module, heads, own, before in (
                (names.query, spec.heads, shard.heads, 0),
                (names.key, spec.kv_heads, shard.kv_heads, spec.heads),
                (names.value, spec.kv_heads, shard.kv_heads, spec.heads + spec.kv_heads),
            )
        ]
        up = [
            split_outputs(module, spec.mlp_size, shard.mlp, spec.mlp_bias)
            for module in (names.gate, names.up)
            if module
        ]
        self._add(f"{layer}.qkv", *qkv)
        held, own = channels(shard.heads), channels(shard.own.heads)
        self._add(f"{layer}.output", split_inputs(names.output, spec.heads * dim, held, own, spec.output_bias))
        self._add(f"{layer}.up", *up, gated=names.gate is not None)
        self._add(f"{layer}.down", split_inputs(names.down, spec.mlp_size, shard.mlp, shard.own.mlp, spec.mlp_bias))
        for key in ("attention_norm", "output_norm", "mlp_norm", "down_norm", "query_norm", "key_norm"):
            if module := getattr(names, key):
                width = dim if key in ("query_norm", "key_norm") else hidden
                self.norms[f"{layer}.{key}"] = NormSource(prefix + module, width, spec.layer_norm)
