"""Where all the weights of one rank come from."""

from collections.abc import Callable, Iterator

from kvferry.engine.models.mtp import MtpSpec
from kvferry.engine.models.shard import Shard
from kvferry.engine.models.sources import (
    LayerSources,
    MatrixSource,
    NormSource,
    Piece,
    Shape,
    Source,
    StackSource,
    prefixed,
)
from kvferry.engine.models.spec import ModelSpec


class WeightMap:
    """A key is a name such as `embedding`, or within a layer one such as `3.mixer.qkv_proj`."""

    def __init__(
        self, spec: ModelSpec, shard: Shard, stored_shape: Callable[[str], Shape | None] = lambda _: None
    ) -> None:
        """`stored_shape` tells which layout a checkpoint has, where there are several."""
        names, hidden = spec.names, spec.hidden_size
        self.sources = spec.outside_layers() if isinstance(spec, MtpSpec) else _outside_layers(spec, shard)
        self.unread: set[str] = set()  # modules that a checkpoint may store, and that nothing reads
        for number, layer in enumerate(spec.layers):
            prefix = names.layer.format(number)
            within = LayerSources(prefix, hidden, shard, names.transposed, spec.layer_norm, stored_shape)
            for role, part in zip(layer._fields, layer, strict=True):
                norms = {"norm": part.norm, "post_norm": part.post_norm}
                own = part.weights(within) | {name: within.norm(module) for name, module in norms.items() if module}
                self.sources |= prefixed(f"{number}.{role}.", own)
                self.unread |= {prefix + module for module in part.unread_modules}
        self.matrices = {key: each for key, each in self.sources.items() if isinstance(each, MatrixSource)}
        self.stacks = {key: each for key, each in self.sources.items() if isinstance(each, StackSource)}

    @property
    def parameters(self) -> int:
        return sum(source.parameters for source in self.sources.values())

    @property
    def active_parameters(self) -> int:
        """Without the experts that a token doesn't choose."""
        idle = (matrix for stack in self.stacks.values() for matrix in stack.matrices[stack.active :])
        return self.parameters - sum(matrix.parameters for matrix in idle)

    def every_matrix(self) -> Iterator[MatrixSource]:
        yield from self.matrices.values()
        for stack in self.stacks.values():
            yield from stack.matrices

    def expected_tensors(self) -> Iterator[tuple[str, Shape]]:
        for source in self.sources.values():
            yield from source.tensors()


def _outside_layers(spec: ModelSpec, shard: Shard) -> dict[str, Source]:
    """These matrices keep 8 bits: an error in them reaches the logits undiluted."""
    names, hidden, width = spec.names, spec.hidden_size, spec.output_size
    vocabulary, pieces = shard.span(spec.vocab_size), {}
    for key, module in (("embedding", names.embedding), ("head", None if spec.tied_head else names.head)):
        if module:
            shape, columns = (spec.vocab_size, width), range(width)
            pieces[key] = Piece(f"{module}.weight", shape, vocabulary.held, columns, kept=(vocabulary.own, columns))
    for key, module, shape in (
        ("positions", names.positions, (spec.context + spec.position_offset, hidden)),
        ("project_in", names.project_in, (hidden, width)),
        ("project_out", names.project_out, (width, hidden)),
    ):
        if module:
            pieces[key] = Piece(f"{module}.weight", shape, range(shape[0]), range(shape[1]))
    sources: dict[str, Source] = {
        key: MatrixSource((piece,), least_bits=8, role="table" if key in ("embedding", "positions") else "head")
        for key, piece in pieces.items()
    }
    if names.final_norm:
        sources["final_norm"] = NormSource(names.final_norm, hidden, spec.layer_norm)
    return sources
