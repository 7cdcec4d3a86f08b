"""Where float weights come from: a checkpoint, or random numbers."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from kvferry.engine.loading.checkpoint import Checkpoint
from kvferry.engine.models.sources import Piece


class RandomWeights:
    """Stands in for a checkpoint. A weight depends on the seed and its place alone, so all TP sizes agree."""

    POOL = (1 << 22) + 15  # a prime

    def __init__(self, seed: int, device: torch.device, dtype: torch.dtype, norm_weight: float) -> None:
        pool = torch.randn(self.POOL, generator=torch.Generator().manual_seed(seed)) * 0.02
        self._pool = pool.to(device, dtype).repeat(2)
        self._norm_weight = norm_weight

    def read(self, name: str, rows: range, columns: range | None = None) -> Tensor:
        if columns is None:
            return self._pool.new_full((len(rows),), self._norm_weight if name.endswith(".weight") else 0.0)
        numbers = (
            torch.arange(rows.start, rows.stop, rows.step, device=self._pool.device)
            + zlib.crc32(name.encode()) % self.POOL
        )
        starts = (numbers * numbers % self.POOL * 48271 + numbers + columns.start) % self.POOL
        windows = self._pool.unfold(0, len(columns) * columns.step, 1)[:, :: columns.step]
        return windows.index_select(0, starts)


Reader = Checkpoint | RandomWeights


def open_floats(reader: Reader, piece: Piece) -> Callable[[slice], Tensor]:
    """From some of a piece's rows to their weights."""
    # Each slice of a transposed weight takes a read for each input, and an expert is small enough to hold whole.
    if piece.transposed and piece.stacked:
        return _read(reader, piece, piece.rows).__getitem__
    return lambda some: _read(reader, piece, piece.rows[some])


def _read(reader: Reader, piece: Piece, rows: range) -> Tensor:
    down, across = (piece.columns, rows) if piece.transposed else (rows, piece.columns)
    above = piece.stacked[0] * piece.shape[piece.transposed] if piece.stacked else 0
    data = reader.read(piece.tensor, range(above + down.start, above + down.stop, down.step), across)
    return data.T if piece.transposed else data
