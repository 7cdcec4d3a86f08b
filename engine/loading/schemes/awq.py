"""`quant_method: awq`, in its usual GEMM layout. A word holds eight neighbouring outputs, the even ones first."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvferry.engine.loading.schemes.base import EVERY_MODULE, Modules, Quantization, Unsupported, covering, group_size
from kvferry.engine.loading.schemes.input_major import InputMajor
from kvferry.engine.models.sources import Piece, Shape
from kvferry.kernels.packing import Packing

SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of each of a word's outputs


@dataclass(frozen=True)
class Awq(InputMajor):
    def codes_shape(self, outputs: int, inputs: int) -> Shape:
        return inputs, -(-outputs // self.per_word)

    def zero_points(self, words: Tensor) -> Tensor:
        return _by_output(words).T

    def open_codes(self, read: Callable[[range, range], Tensor], piece: Piece) -> Callable[[slice], Tensor]:
        held, _ = covering(piece.rows, self.per_word)
        words = read(piece.columns, held)

        def read_codes(some: slice) -> Tensor:
            own, kept = covering(piece.rows[some], self.per_word)
            return _by_output(words[:, own.start - held.start : own.stop - held.start])[kept]

        return read_codes


def _by_output(words: Tensor) -> Tensor:
    """From [rows, words] to [outputs, rows]."""
    turned = words.T.contiguous()
    return torch.stack([(turned >> shift).to(torch.uint8) & 15 for shift in SHIFTS], 1).flatten(0, 1)


def parse(config: dict[str, Any]) -> Quantization:
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    if layout != "gemm" or config.get("backend") == "llm-awq":
        raise Unsupported(f"awq in the {'llm-awq' if layout == 'gemm' else layout} layout")
    if (bits := config.get("bits", config.get("w_bit", 4))) != 4:
        raise Unsupported(f"awq with {bits} bits")
    group = group_size(config.get("group_size", config.get("q_group_size", 128)))
    scheme = Awq(Packing("uint4", group, "float16", zeros=True))
    skipped = Modules.within(config.get("modules_to_not_convert"), "head", "table")
    return Quantization("awq", ((EVERY_MODULE, scheme),), skipped)
