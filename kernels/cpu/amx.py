"""Intel's Advanced Matrix Extensions: eight tile registers, each of up to 16 rows of 64 bytes, and their products."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from kvferry.kernels.cpu.emit import I8, I16, I64, VOID, Code, Pointer, Value

MOST_ROWS, ROW_BYTES = 16, 64
ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA = 158, 0x1023, 18  # Linux's system call and its arguments

Shape = tuple[Value | int, int]  # rows, and bytes in each


def refusal() -> str | None:
    """Ask Linux to let this process use the tiles. Without that, the first tile instruction would kill it."""
    arguments = map(ctypes.c_long, (ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA))
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments):
        return f"Linux refused the permission to use AMX ({os.strerror(ctypes.get_errno())})"
    return None


class Tiles:
    """The instructions. A tile is named by its number."""

    def __init__(self, code: Code) -> None:
        self._code = code

    def zero(self, tile: int) -> None:
        self._code.call("llvm.x86.tilezero", VOID, I8(tile))

    def load(self, tile: int, memory: Pointer, stride_bytes: int) -> None:
        self._code.call("llvm.x86.tileloadd64", VOID, I8(tile), memory.ir, I64(stride_bytes))

    def store(self, tile: int, memory: Pointer, stride_bytes: int) -> None:
        self._code.call("llvm.x86.tilestored64", VOID, I8(tile), memory.ir, I64(stride_bytes))

    def multiply_add(self, kind: Literal["bf16ps", "bsud"], sums: int, inputs: int, weights: int) -> None:
        """bfloat16 into floats, or signed by unsigned bytes into integers. A row of sums depends on no other."""
        self._code.call(f"llvm.x86.tdp{kind}", VOID, I8(sums), I8(inputs), I8(weights))


@contextmanager
def configured(code: Code, shapes: Sequence[Shape]) -> Iterator[Tiles]:
    """The tiles are released afterwards, or else Linux would save their 8 KiB at every switch of threads."""
    config = code.stack(I8, 64)
    for word in range(8):
        config.of(I64)[word] = 0
    config[0] = 1  # the palette
    for tile, (rows, row_bytes) in enumerate(shapes):
        (config + 16).of(I16)[tile] = row_bytes
        config[48 + tile] = code.value(rows).trunc(I8)
    code.call("llvm.x86.ldtilecfg", VOID, config.ir)
    yield Tiles(code)
    code.call("llvm.x86.tilerelease", VOID)
