"""What a scheme says of one stored weight, and what a config says of which weights have which scheme."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from kvferry.engine.loading.checkpoint import Checkpoint
from kvferry.engine.loading.readers import Reader
from kvferry.engine.loading.tensors import StoredTensors
from kvferry.engine.models.sources import Piece, Role, Shape
from kvferry.kernels.packed import PackedRows
from kvferry.kernels.packing import Packing, ScaleType

SCALE_TYPES: dict[str, ScaleType] = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "e4m3",
    "F8_E8M0": "e8m0",
    "U8": "e8m0",
}
# From some of a piece's rows to their codes in the piece's columns, and their scales and zeros in all the weight's.
ReadRows = Callable[[slice], PackedRows]


class Unsupported(ValueError):
    """Its text names what the checkpoint has, and follows the word "has"."""


class Expected(NamedTuple):
    name: str
    shape: Shape  # dimensions of 1 don't count
    dtypes: Collection[str]


@dataclass(frozen=True)
class Scheme(ABC):
    packing: Packing  # as in the file, where a group may have any size

    @abstractmethod
    def code_names(self, weight: str) -> tuple[str, ...]:
        """The tensors that may hold the codes of the weight of this name."""

    @abstractmethod
    def fitted(self, piece: Piece, stored: StoredTensors) -> Self:
        """With what only the tensors tell, such as the scales' type."""

    @abstractmethod
    def tensors(self, piece: Piece) -> Iterator[Expected]:
        """Those of a fitted scheme."""

    @abstractmethod
    def open(self, reader: Reader, piece: Piece, device: torch.device) -> ReadRows: ...

    def order_name(self, weight: str) -> str | None:
        """The tensor that may give each input's group."""
        return None


@dataclass(frozen=True)
class Modules:
    """Some of a model's modules."""

    roles: frozenset[Role] = frozenset()
    pattern: re.Pattern[str] | None = None  # it matches from the start of a name

    @classmethod
    def of(cls, patterns: Iterable[str] = (), *roles: Role) -> Self:
        joined = "|".join(f"(?:{each})" for each in patterns)
        return cls(frozenset(roles), re.compile(joined) if joined else None)

    @classmethod
    def within(cls, patterns: Any, *roles: Role) -> Self:
        """Those whose names have one of the patterns, between dots or at an end. `*` and `.*` stand for anything."""
        literals = (re.split(r"\.?\*", each.strip(".")) for each in listed(patterns))
        joined = "|".join(".*".join(map(re.escape, each)) for each in literals)
        return cls.of([rf"(?:[^.]*\.)*(?:{joined})(?:\.|$)"] if joined else [], *roles)

    def has(self, spellings: Sequence[str], role: Role) -> bool:
        return role in self.roles or bool(self.pattern and any(map(self.pattern.match, spellings)))


EVERY_MODULE = Modules.of((), "layer", "head", "table")


@dataclass(frozen=True)
class Quantization:
    method: str  # as `quant_method` names it
    rules: tuple[tuple[Modules, Scheme], ...]  # the first that has a module gives its scheme
    skipped: Modules
    text: str = ""  # the config, for the model's identity


def module_of(weight: str) -> str:
    return weight.removesuffix(".weight")


def listed(names: Any) -> list[str]:
    if not isinstance(names or [], list):
        raise TypeError(f"{names!r} is not a list")
    return list(names or [])


def group_size(size: Any) -> int:
    """As `Packing.group`. Configs write a whole row as -1 or null."""
    if size not in (None, -1) and not (isinstance(size, int) and size > 0):
        raise ValueError(f"{size!r} is no size for a group")
    return 0 if size in (None, -1) else int(size)


def stored_rows(
    reader: Reader, name: str, width: int, rows: range, columns: range | None, device: torch.device
) -> Tensor:
    """Of a tensor taken as [rows, width]. What has 8 bits comes as bytes."""
    assert isinstance(reader, Checkpoint)
    return reader.read_stored(name, width, rows, columns).contiguous().to(device)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The codes of [rows, words], one in each byte. A word's lowest bits come first."""
    data = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(1)


def covering(indices: range, per_word: int) -> tuple[range, slice]:
    """The words that hold these codes, and where they lie among those words' codes."""
    first = indices.start // per_word
    skipped = first * per_word
    words = range(first, indices[-1] // per_word + 1)
    return words, slice(indices.start - skipped, indices[-1] + 1 - skipped, indices.step)
