"""The sum over ranks on one host, through shared memory. It is an operation, so a step stays one call."""

import mmap
import os
from typing import Any, Generic, NamedTuple

import torch

from kvferry.kernels.collective import Rendezvous
from kvferry.kernels.cpu.emit import F32, I64, Pointer, Value
from kvferry.kernels.cpu.pool import wait_while
from kvferry.kernels.cpu.program import OperationCode, T
from kvferry.kernels.cpu.target import Target

# Each rank has a count of the pieces that it has published, then two slots that it fills in turn. Two are enough:
# nobody publishes piece n + 1 before it has read all of piece n.
PIECE_FLOATS = 32 << 10
COUNT_BYTES = 128
RANK_BYTES = COUNT_BYTES + 2 * 4 * PIECE_FLOATS


class ExchangeArguments(NamedTuple, Generic[T]):
    x: T
    y: T
    width: T
    shared: T
    rank: T
    ranks: T
    accumulate: T


def open_shared(group: Rendezvous) -> torch.Tensor:
    """Whichever rank comes first creates the file. Whoever named it removes it, once all have opened it."""
    if group.size == 1:
        return torch.zeros(RANK_BYTES, dtype=torch.uint8)
    descriptor = os.open(group.shared_file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        os.ftruncate(descriptor, group.size * RANK_BYTES)
        return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
    finally:
        os.close(descriptor)


def all_reduce(module: Any, target: Target) -> None:
    """One item. Every rank adds in order of rank, so all get the same bits."""
    code = OperationCode(module, target)
    given = code.read(ExchangeArguments[Value])

    def count(rank: Value) -> Pointer:
        return (given.shared + rank * RANK_BYTES).as_pointer(I64)

    def slot(rank: Value | int) -> Pointer:
        return (given.shared + rank * RANK_BYTES + COUNT_BYTES).as_pointer(F32) + piece % 2 * PIECE_FLOATS

    total = code.step.rows * given.width
    with code.loop(0, total, PIECE_FLOATS) as start:
        x, y = (address.as_pointer(F32) + start for address in (given.x, given.y))
        length, piece = code.min(total - start, PIECE_FLOATS), count(given.rank).atomic_read()
        for at, mask in code.vectors(length):
            (slot(given.rank) + at).store((x + at).load(mask))
        count(given.rank).atomic("add", 1)
        with code.loop(0, given.ranks) as rank:
            wait_while(code, lambda: count(rank).atomic_read() <= piece)
        for at, mask in code.vectors(length):
            result = code.variable((slot(0) + at).load())
            with code.loop(1, given.ranks) as rank:
                result.value += (slot(rank) + at).load()
            with code.when(given.accumulate.differs(0)):
                result.value += (y + at).load(mask)
            (y + at).store(result.value, mask)
    code.finish()
