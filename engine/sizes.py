"""Byte sizes and token counts as people write them."""

import math
import re
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

GIB = 2**30
UNITS = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("ib", 1024), ("i", 1024), ("b", 1000))
}
MULTIPLES = {"k": 1000, "m": 1000**2, "K": 1024, "M": 1024**2}


def parse_size(size: object) -> int:
    """`512MiB`, `1.5 GB`, or a bare number of GiB."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d+)?)\s*([a-z]*)", str(size).strip().lower())
    if not match or (match[2] and match[2] not in UNITS):
        raise ValueError(f"{size!r} is not a size. Write it like 512MiB or 4GiB; a bare number is GiB")
    return round(float(match[1]) * UNITS.get(match[2], GIB))


def parse_tokens(count: object) -> object:
    """As in vLLM, `32k` is 32,000 and `32K` is 32,768. Anything else is left for the check of an integer."""
    match = re.fullmatch(r"(\d*\.?\d+)([km])|(\d+)([KM])", count.strip()) if isinstance(count, str) else None
    return round(float(match[1] or match[3]) * MULTIPLES[match[2] or match[4]]) if match else count


def format_size(size: float) -> str:
    """Rounded up, so that a size that we recommend is enough."""
    power = min(4, max(0, int(math.log2(max(size, 1)) // 10)))
    return f"{math.ceil(size / 1024**power * 10) / 10:g}{('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


# Dumped with its unit, since a bare number would be read back as GiB.
Size = Annotated[int, BeforeValidator(parse_size), PlainSerializer(lambda size: f"{size}B")]
Tokens = BeforeValidator(parse_tokens)
