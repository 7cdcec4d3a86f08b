"""The attention kernel's tile sizes: the defaults, and each card's table, which `scripts/gpu-check --tune` fills."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from kvferry.kernels.cuda.streams import HOPPER
from kvferry.kernels.host import cache_folder, save_to_cache

VERSION = 1
LEAST_TILE = 16  # of a tensor core

logger = logging.getLogger(__name__)

Phase = Literal["prefill", "decode"]


class Tiles(NamedTuple):
    rows: int  # (token, query head) pairs
    keys: int
    warps: int
    stages: int


class Heads(NamedTuple):
    """What the best tiles depend on, beside the card."""

    share: int  # query heads to a KV head
    dim: int
    itemsize: int  # of the queries or the cache, whichever is larger
    capped: bool

    @property
    def tile_dim(self) -> int:
        return tile_for(self.dim)

    def key(self, phase: Phase) -> str:
        return f"{phase} share={self.share} dim={self.dim} bytes={self.itemsize} capped={self.capped}"

    def default(self, phase: Phase, capability: tuple[int, int]) -> Tiles:
        """These fit the smallest card's 99 KiB of shared memory, and in 16-bit types they spill no registers."""
        keys = max(LEAST_TILE, min(64, (16 << 10) // (self.tile_dim * self.itemsize)))
        rows = 2 * keys if phase == "prefill" else tile_for(self.share)
        if self.tile_dim > 256:
            return Tiles(rows if self.itemsize == 2 else tile_for(self.share), keys, 8, 4 // self.itemsize)
        if phase == "prefill" and self.tile_dim == 128 and capability[0] != HOPPER:
            keys = min(keys, 32)  # only Hopper multiplies straight from shared memory; others load the keys first
        return Tiles(rows, keys, 8 if rows >= 128 or rows * self.tile_dim >= 64 * 256 else 4, 3)


def tile_for(count: int) -> int:
    return max(LEAST_TILE, 1 << (count - 1).bit_length())


def table_path(card: str) -> Path:
    return cache_folder() / "tiles" / f"{re.sub(r'[^0-9A-Za-z]+', '-', card)}.json"


def load_table(card: str) -> dict[str, Tiles]:
    """Empty if the card has not been tuned."""
    path = table_path(card)
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_text())
        if stored["version"] != VERSION:
            raise ValueError(f"its version is {stored['version']}, not {VERSION}")
        return {key: Tiles(*map(int, sizes)) for key, sizes in dict(stored["tiles"]).items()}
    except (OSError, ValueError, KeyError, TypeError) as error:
        logger.warning("Ignoring the tile table %s: %r. `scripts/gpu-check --tune` writes a new one.", path, error)
        return {}


def save_table(card: str, table: Mapping[str, Tiles]) -> None:
    save_to_cache(table_path(card), json.dumps({"version": VERSION, "tiles": table}).encode())
