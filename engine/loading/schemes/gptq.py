"""`quant_method: gptq`. A word holds neighbouring inputs, and with activation order `g_idx` gives each one's group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvferry.engine.loading.schemes.base import (
    EVERY_MODULE,
    Modules,
    Quantization,
    Scheme,
    Unsupported,
    covering,
    group_size,
    listed,
    module_of,
    unpacked,
)
from kvferry.engine.loading.schemes.input_major import InputMajor
from kvferry.engine.models.sources import Piece, Role, Shape
from kvferry.kernels.packing import Packing

ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first format stores each zero point less 1


@dataclass(frozen=True)
class Gptq(InputMajor):
    zero_offset: int = 1

    def order_name(self, weight: str) -> str | None:
        return f"{module_of(weight)}.g_idx"

    def codes_shape(self, outputs: int, inputs: int) -> Shape:
        return -(-inputs // self.per_word), outputs

    def zero_points(self, words: Tensor) -> Tensor:
        # To the whole word: where a zero point was 0, GPTQModel's subtraction borrowed from its neighbour.
        ones = 0x11111111 if self.packing.bits == 4 else 0x01010101
        return unpacked(words + self.zero_offset * ones, self.packing.bits)

    def open_codes(self, read: Callable[[range, range], Tensor], piece: Piece) -> Callable[[slice], Tensor]:
        rows, kept = covering(piece.columns, self.per_word)
        words = read(rows, piece.rows).T
        return lambda some: unpacked(words[some], self.packing.bits)[:, kept]


def parse(config: dict[str, Any]) -> Quantization:
    for key in ("is_marlin_format", "adapter", "rotation"):
        if config.get(key):
            raise Unsupported(f"gptq with {key}")
    # GPTQModel's `dynamic` maps patterns to their own settings, or with "-:" to being skipped.
    dynamic = config.get("dynamic") or {}
    rules = [
        (Modules.of([pattern.removeprefix("+:")]), _scheme(config | own))
        for pattern, own in dynamic.items()
        if not pattern.startswith("-:")
    ]
    skipped = [pattern.removeprefix("-:") for pattern in dynamic if pattern.startswith("-:")]
    if blocks := listed(config.get("modules_in_block_to_quantize")):
        names = (name for block in blocks for name in (block if isinstance(block, list) else [block]))
        skipped.append(rf"(?!.*(?:{'|'.join(names)})$|.*lm_head$)")
    roles: tuple[Role, ...] = ("table",) if config.get("lm_head") else ("table", "head")
    return Quantization("gptq", (*rules, (EVERY_MODULE, _scheme(config))), Modules.of(skipped, *roles))


def _scheme(config: dict[str, Any]) -> Scheme:
    form, bits = config.get("checkpoint_format") or config.get("format") or "gptq", config["bits"]
    if form not in ZERO_OFFSETS:
        raise Unsupported(f"gptq in the {form} format")
    if bits not in (4, 8):
        raise Unsupported(f"gptq with {bits} bits")
    if (word := config.get("pack_dtype") or "int32") != "int32":
        raise Unsupported(f"gptq packed in {word}")
    group = group_size(config.get("group_size", 128))
    ordered = bool(group and config.get("desc_act") and not config.get("static_groups"))
    packing = Packing("uint4" if bits == 4 else "uint8", group, "float16", not config.get("sym"), ordered=ordered)
    return Gptq(packing, ZERO_OFFSETS[form])
