"""`quant_method: mxfp4`, as in gpt-oss: stacked experts in e2m1, with a power of two for each 32 inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvferry.engine.loading.schemes.base import Expected, Modules, Quantization
from kvferry.engine.loading.schemes.row_major import RowMajor
from kvferry.engine.models.sources import Piece
from kvferry.kernels.packing import Packing

MXFP4 = Packing("e2m1", 32, "e8m0")


@dataclass(frozen=True)
class Blocks(RowMajor):
    """The codes are [expert, output, group, byte], though the float weights are transposed."""

    def tensors(self, piece: Piece) -> Iterator[Expected]:
        codes, scales = super().tensors(piece)
        yield codes._replace(shape=(*codes.shape[:-1], self.packing.groups(piece.shape[1]), MXFP4.group // 2))
        yield scales

    def _is_transposed(self, piece: Piece) -> bool:
        return False


def parse(config: dict[str, Any]) -> Quantization:
    scheme = Blocks(MXFP4, codes=("{weight}_blocks",), scales=("{weight}_scales",), stacks=True)
    experts = Modules.within(["experts"])
    return Quantization("mxfp4", ((experts, scheme),), Modules.within(config.get("modules_to_not_convert")))
