"""Codes that lie as the float weight did, with a grid of scales. Most formats differ from it only in their names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from kvferry.engine.loading.readers import Reader
from kvferry.engine.loading.schemes.base import (
    SCALE_TYPES,
    Expected,
    ReadRows,
    Scheme,
    Unsupported,
    covering,
    module_of,
    stored_rows,
    unpacked,
)
from kvferry.engine.loading.tensors import FLOATS, StoredTensors
from kvferry.engine.models.sources import Piece
from kvferry.kernels.packed import PackedRows

# For each element, the types that may store it and how many codes each holds. I8 is signed, and I32 is not.
CODES_PER_WORD = {
    "e4m3": {"F8_E4M3": 1},
    "e2m1": {"U8": 2},
    "uint8": {"I8": 1, "I32": 4},
    "uint4": {"I8": 1, "I32": 8},
}


@dataclass(frozen=True)
class RowMajor(Scheme):
    """In a tensor's name, {weight} is the float weight's name and {module} its module's."""

    height: int = 1  # outputs that share a scale, or 0 for all of them
    codes: tuple[str, ...] = ("{weight}",)  # any one of these
    scales: tuple[str, ...] = ("{module}.weight_scale",)
    global_scale: str | None = None
    global_divides: bool = False
    stacks: bool = False  # it also reads all of a layer's experts from one tensor
    word: str = ""  # the codes' stored type
    zero_word: str = "I8"

    def code_names(self, weight: str) -> tuple[str, ...]:
        return tuple(_named(each, weight) for each in self.codes)

    def order_name(self, weight: str) -> str | None:
        return f"{module_of(weight)}.weight_g_idx"

    def fitted(self, piece: Piece, stored: StoredTensors) -> Self:
        def found(names: tuple[str, ...]) -> str:
            return next((each for each in names if stored.dtype(_named(each, piece.tensor))), names[0])

        if piece.stacked and not self.stacks:
            raise Unsupported(f"all the experts of {piece.tensor} quantized in one tensor")
        codes, scales = found(self.codes), found(self.scales)
        word, scale_name = stored.dtype(_named(codes, piece.tensor)) or "", _named(scales, piece.tensor)
        per_word = CODES_PER_WORD[self.packing.element].get(word)
        if not per_word or (per_word > 1 and self._is_transposed(piece)):
            raise Unsupported(f"{_named(codes, piece.tensor)} stored as {word}, where its config says {self._element}")
        height, count = self.height, math.prod(stored.shape(scale_name) or ()) // (piece.stacked or (0, 1))[1]
        if not self.packing.group:  # configs don't always say whether a scale is for a tensor or for each output
            height = int(count > 1)
        packing = self.packing._replace(scale=SCALE_TYPES.get(stored.dtype(scale_name) or "", self.packing.scale))
        zero_word = "I32" if stored.dtype(_zeros_name(piece)) == "I32" else "I8"
        return replace(
            self, packing=packing, height=height, codes=(codes,), scales=(scales,), word=word, zero_word=zero_word
        )

    def tensors(self, piece: Piece) -> Iterator[Expected]:
        stack, turn = piece.stacked[1:] if piece.stacked else (), -1 if self._is_transposed(piece) else 1
        (outputs, inputs), (down, across) = piece.shape, self._grid(piece)
        codes = (outputs, -(-inputs // self._per_word(self.word)))
        yield Expected(_named(self.codes[0], piece.tensor), (*stack, *codes[::turn]), [self.word])
        yield Expected(_named(self.scales[0], piece.tensor), (*stack, *(down, across)[::turn]), SCALE_TYPES)
        if self.packing.zeros:
            yield Expected(_zeros_name(piece), (-(-down // self._per_word(self.zero_word)), across), [self.zero_word])
        if self.global_scale:
            yield Expected(_named(self.global_scale, piece.tensor), (), FLOATS)

    def open(self, reader: Reader, piece: Piece, device: torch.device) -> ReadRows:
        place, (outputs, inputs) = piece.stacked[0] if piece.stacked else 0, piece.shape
        codes_name, per_word = _named(self.codes[0], piece.tensor), self._per_word(self.word)

        def read(name: str, height: int, width: int, rows: range, columns: range | None = None) -> Tensor:
            own = range(place * height + rows.start, place * height + rows.stop, rows.step)
            return stored_rows(reader, name, width, own, columns, device)

        down, across = self._grid(piece)
        scales_name, whole, zeros, factor = _named(self.scales[0], piece.tensor), None, None, None
        if self._is_transposed(piece):
            scales = read(scales_name, across, down, range(across)).T
            whole = read(codes_name, inputs, outputs, piece.columns, piece.rows).T
        else:
            scales = read(scales_name, down, across, range(down))
        if self.packing.zeros:  # these are packed along the outputs
            height = -(-down // self._per_word(self.zero_word))
            zeros = self._codes(read(_zeros_name(piece), height, across, range(height)).T, self.zero_word).T
        if self.global_scale:
            factor = read(_named(self.global_scale, piece.tensor), 1, 1, range(1)).float().flatten()
            factor = 1 / factor if self.global_divides else factor

        def read_rows(some: slice) -> PackedRows:
            rows = piece.rows[some]
            if whole is None:
                words, kept = covering(piece.columns, per_word)
                codes = self._codes(read(codes_name, outputs, -(-inputs // per_word), rows, words), self.word)[:, kept]
            else:
                codes = self._codes(whole[some], self.word)
            blocks = torch.arange(rows.start, rows.stop, rows.step, device=device) // (self.height or outputs)
            row_scales = None if factor is None else factor.repeat(len(rows))
            return PackedRows(codes, scales[blocks], None if zeros is None else zeros[blocks], row_scales)

        return read_rows

    @property
    def _element(self) -> str:
        return self.packing.element.removeprefix("u")

    def _is_transposed(self, piece: Piece) -> bool:
        return piece.transposed

    def _grid(self, piece: Piece) -> tuple[int, int]:
        outputs, inputs = piece.shape
        return -(-outputs // (self.height or outputs)), self.packing.groups(inputs)

    def _per_word(self, word: str) -> int:
        return CODES_PER_WORD[self.packing.element][word]

    def _codes(self, words: Tensor, word: str) -> Tensor:
        if word == "I8":
            return words + self.packing.midpoint & (1 << self.packing.bits) - 1
        return unpacked(words, self.packing.bits)


def _named(template: str, weight: str) -> str:
    return template.format(weight=weight, module=module_of(weight))


def _zeros_name(piece: Piece) -> str:
    return f"{module_of(piece.tensor)}.weight_zero_point"
