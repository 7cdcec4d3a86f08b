"""What GPTQ and AWQ share: integers in int32 words, in tensors with the inputs down and the outputs across."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from kvferry.engine.errors import ConfigError
from kvferry.engine.loading.readers import Reader
from kvferry.engine.loading.schemes.base import (
    SCALE_TYPES,
    Expected,
    ReadRows,
    Scheme,
    Unsupported,
    module_of,
    stored_rows,
)
from kvferry.engine.loading.tensors import StoredTensors
from kvferry.engine.models.sources import Piece, Shape
from kvferry.kernels.packed import PackedRows


@dataclass(frozen=True)
class InputMajor(Scheme):
    @property
    def per_word(self) -> int:
        return 32 // self.packing.bits

    def code_names(self, weight: str) -> tuple[str, ...]:
        return (f"{module_of(weight)}.qweight",)

    def fitted(self, piece: Piece, stored: StoredTensors) -> Self:
        if piece.stacked:
            raise Unsupported(f"all the experts of {piece.tensor} quantized in one tensor")
        scale = SCALE_TYPES.get(stored.dtype(f"{module_of(piece.tensor)}.scales") or "", self.packing.scale)
        return replace(self, packing=self.packing._replace(scale=scale))

    def tensors(self, piece: Piece) -> Iterator[Expected]:
        module, (outputs, inputs) = module_of(piece.tensor), piece.shape
        groups = self.packing.groups(inputs)
        yield Expected(f"{module}.qweight", self.codes_shape(outputs, inputs), ["I32"])
        yield Expected(f"{module}.scales", (groups, outputs), ["F16", "BF16", "F32"])
        yield Expected(f"{module}.qzeros", (groups, -(-outputs // self.per_word)), ["I32"])

    def open(self, reader: Reader, piece: Piece, device: torch.device) -> ReadRows:
        """A slice of the outputs would take a read for each input, so the piece's words are read at once."""
        codes, scales, zeros = self.tensors(piece)

        def read(tensor: Expected, rows: range, columns: range | None = None) -> Tensor:
            return stored_rows(reader, tensor.name, tensor.shape[1], rows, columns, device)

        groups, own = range(scales.shape[0]), slice(piece.rows.start, piece.rows.stop, piece.rows.step)
        own_scales = read(scales, groups).T[own]
        own_zeros = self.zero_points(read(zeros, groups)).T[own]
        if not self.packing.zeros and bool((own_zeros != self.packing.midpoint).any()):
            raise ConfigError(
                f"config.json has sym: true, but the zero points in {zeros.name} are not all {self.packing.midpoint}. "
                "Correct its sym or its checkpoint_format."
            )
        read_codes = self.open_codes(lambda rows, columns: read(codes, rows, columns), piece)
        return lambda some: PackedRows(
            read_codes(some), own_scales[some], own_zeros[some] if self.packing.zeros else None
        )

    @abstractmethod
    def codes_shape(self, outputs: int, inputs: int) -> Shape: ...

    @abstractmethod
    def zero_points(self, words: Tensor) -> Tensor:
        """uint8 [groups, outputs]"""

    @abstractmethod
    def open_codes(self, read: Callable[[range, range], Tensor], piece: Piece) -> Callable[[slice], Tensor]:
        """`read` gives rows and columns of the words."""
