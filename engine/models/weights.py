"""All the matrices and norms of one rank: where they come from, and the loaded ones."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import LayerSources, MatrixSource, NormSource, Piece
from kvferry.engine.models.spec import ModelSpec
from kvferry.kernels.contract import Matrix
from kvferry.kernels.operands import Norm

T = TypeVar("T")


class Weights(NamedTuple):
    """By the keys of `WeightMap`."""

    matrices: dict[str, Matrix]
    norms: dict[str, Norm]

    def under(self, prefix: str) -> "Weights":
        def some(named: Mapping[str, T]) -> dict[str, T]:
            return {key.removeprefix(prefix): each for key, each in named.items() if key.startswith(prefix)}

        return Weights(some(self.matrices), some(self.norms))


class WeightMap:
    """A key is a name such as `embedding`, or within a layer one such as `3.mixer.qkv_proj`."""

    def __init__(self, spec: ModelSpec, shard: Shard) -> None:
        names, hidden, width = spec.names, spec.hidden_size, spec.output_size
        vocabulary, sources = shard.span(spec.vocab_size), dict[str, MatrixSource | NormSource]()
        for key, module in (("embedding", names.embedding), ("head", None if spec.tied_head else names.head)):
            if module:
                shape, columns = (spec.vocab_size, width), range(width)
                piece = Piece(module, shape, vocabulary.held, columns, kept=(vocabulary.own, columns))
                sources[key] = MatrixSource((piece,))
        for key, module, shape in (
            ("positions", names.positions, (spec.context + spec.position_offset, hidden)),
            ("project_in", names.project_in, (hidden, width)),
            ("project_out", names.project_out, (width, hidden)),
        ):
            if module:
                sources[key] = MatrixSource((Piece(module, shape, range(shape[0]), range(shape[1])),))
        if names.final_norm:
            sources["final_norm"] = NormSource(names.final_norm, hidden, spec.layer_norm)
        for number, layer in enumerate(spec.layers):
            within = LayerSources(names.layer.format(number), hidden, shard, names.transposed, spec.layer_norm)
            for role, part in zip(layer._fields, layer, strict=True):
                norms = {"norm": part.norm, "post_norm": part.post_norm}
                own = part.weights(within) | {name: within.norm(module) for name, module in norms.items() if module}
                sources |= {f"{number}.{role}.{name}": source for name, source in own.items()}
        self.matrices = {key: each for key, each in sources.items() if isinstance(each, MatrixSource)}
        self.norms = {key: each for key, each in sources.items() if isinstance(each, NormSource)}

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
