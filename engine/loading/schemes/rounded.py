"""Codes that are made from floats as they load: for `quantization: fp8`, and for random weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from kvferry.engine.loading.readers import Reader, open_floats
from kvferry.engine.loading.schemes.base import Expected, ReadRows, Scheme
from kvferry.engine.loading.tensors import StoredTensors
from kvferry.engine.models.sources import Piece
from kvferry.kernels.packed import E2M1, SCALE_DTYPES, PackedRows, round_to_fp8
from kvferry.kernels.packing import Packing

RANDOM_EXPONENTS = {"e4m3": -11, "uint8": -10, "uint4": -7, "e2m1": -6}  # scales that suit `RandomWeights`
E4M3_ONE = 0x38


@dataclass(frozen=True)
class RoundedToFp8(Scheme):
    """A scale is that of the whole row, so that every number of ranks gives the same codes."""

    def code_names(self, weight: str) -> tuple[str, ...]:
        return ()

    def fitted(self, piece: Piece, stored: StoredTensors) -> Self:
        return self

    def tensors(self, piece: Piece) -> Iterator[Expected]:
        return iter(())

    def open(self, reader: Reader, piece: Piece, device: torch.device) -> ReadRows:
        read = open_floats(reader, replace(piece, columns=range(piece.shape[1])))

        def read_rows(some: slice) -> PackedRows:
            rows = round_to_fp8(read(some).to(device))
            return rows._replace(codes=rows.codes[:, piece.columns.start : piece.columns.stop])

        return read_rows


@dataclass(frozen=True)
class RoundedRandom(RoundedToFp8):
    """In any packing, with one scale throughout."""

    def open(self, reader: Reader, piece: Piece, device: torch.device) -> ReadRows:
        read, packing, exponent = open_floats(reader, piece), self.packing, RANDOM_EXPONENTS[self.packing.element]
        scale = 1.0 if packing.row_scales else 2.0**exponent
        stored = {"e4m3": E4M3_ONE, "e8m0": 127 + exponent}.get(packing.scale, scale)

        def read_rows(some: slice) -> PackedRows:
            codes = _nearest(read(some).to(device, torch.float32) * 2.0**-exponent, packing)
            size = (len(codes), packing.groups(piece.shape[1]))
            scales = codes.new_full(size, stored, dtype=SCALE_DTYPES[packing.scale])
            zeros = codes.new_full(size, packing.midpoint) if packing.zeros else None
            row_scales = codes.new_full(size[:1], 2.0**exponent, dtype=torch.float32) if packing.row_scales else None
            return PackedRows(codes, scales, zeros, row_scales)

        return read_rows


def _nearest(values: Tensor, packing: Packing) -> Tensor:
    if packing.is_integer:
        return (values.round() + packing.midpoint).clamp_(0, 2 * packing.midpoint - 1).to(torch.uint8)
    if packing.element == "e4m3":
        return values.to(torch.float8_e4m3fn).view(torch.uint8)
    levels = values.new_tensor(E2M1[:8])
    return (torch.bucketize(values.abs().contiguous(), (levels[1:] + levels[:-1]) / 2) + 8 * (values < 0)).byte()


FP8_ON_LOAD = RoundedToFp8(Packing("e4m3", fp8_inputs=True))
