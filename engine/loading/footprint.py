"""What one rank's quantized weights will take, and in which packings, before any of them is read."""

from typing import NamedTuple

from kvferry.engine.loading.columns import expected_columns, held_packing
from kvferry.engine.loading.storage import Storage
from kvferry.engine.models.sources import MatrixSource
from kvferry.engine.models.weights import WeightMap
from kvferry.kernels.packing import Packing, Use


class Footprint(NamedTuple):
    size: int
    packings: tuple[tuple[Use, Packing], ...]


def uses_of(matrix: MatrixSource, is_head: bool) -> tuple[Use, ...]:
    """The operations that read a matrix which is no expert. `is_head` is for an embedding that is tied."""
    if matrix.role != "table":
        return ("linear",)
    return ("embed", "linear") if is_head else ("embed",)


def footprint(storage: Storage, weights: WeightMap, tied_head: bool, float_bytes: int) -> Footprint:
    size = weights.parameters * float_bytes
    packings: set[tuple[Use, Packing]] = set()

    def add(matrices: tuple[MatrixSource, ...], uses: tuple[Use, ...], repeats: int = 1) -> int:
        """The bytes that packing them saves."""
        pieces = [(piece, storage.scheme(piece, matrix)) for matrix in matrices for piece in matrix.pieces]
        packed = [(piece, scheme.packing) for piece, scheme in pieces if scheme]
        held = [held_packing(stored, piece) for piece, stored in packed]
        if "experts" in uses and (len(packed) < len(pieces) or len(set(held)) > 1):
            return 0
        if "embed" in uses and any(each.ordered for each in held):
            return 0
        packings.update((use, each) for use in uses for each in set(held))
        saved = 0
        for (piece, stored), packing in zip(packed, held, strict=True):
            row = packing.row_bytes(expected_columns(stored, piece))
            saved += len(piece.rows) * (len(piece.columns) * float_bytes - row)
        orders = {each.pieces[0] for each in matrices}
        saved -= sum(4 * len(piece.columns) for piece, stored in packed if stored.ordered and piece in orders)
        return saved * repeats

    for key, matrix in weights.matrices.items():
        size -= add((matrix,), uses_of(matrix, tied_head and key == "embedding"))
    for stack in weights.stacks.values():
        # A config treats a layer's experts alike, and there are thousands of them.
        some = stack.matrices if storage.tensors else stack.matrices[:1]
        size -= add(some, ("experts",), len(stack.matrices) // len(some))
    return Footprint(size, tuple(sorted(packings)))
