"""Programs: lists of operations that the thread pool runs in one call from Python.

An operation is cut into items that may run in any order. It is a function named `run` of
(its arguments, the step, an item number, its thread's `Hand`).
"""

import struct
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from kvferry.kernels.cpu.emit import I64, Code, Value
from kvferry.kernels.cpu.target import Target

T = TypeVar("T")
Record = TypeVar("Record", bound=NamedTuple)
Argument = Tensor | int | float | None  # each becomes 64 bits: an address, a number, a float's bits, or 0

OPERATION_WORDS = 32
ROWS_PER_ITEM = 4  # of an operation that goes row by row
ALL_ROWS = 1 << 40  # of one that is a single item


class Step(NamedTuple, Generic[T]):
    """What changes from one run of a program to the next."""

    rows: T
    spans: T  # how many runs of a few rows, each within one sequence
    span_starts: T  # int32 [spans + 1]
    token_ids: T
    positions: T
    sequence_of_row: T
    tables: T
    sequences: T
    table_width: T
    # Only for a batch with recurrent state.
    sequence_starts: T
    state_sources: T
    state_targets: T
    # Only for a batch with adapters.
    adapter_of_row: T  # int32: its slot, or -1
    rows_by_adapter: T  # int32: the rows in order of slot
    adapter_blocks: T  # int32 [block, slot|first|end], as places in that order
    adapter_block_count: T


class Hand(IntEnum):
    """Words that say what a thread is working on."""

    TICKET = 0  # names its item, until another thread has taken that over
    OFFER = 1  # the ticket while the item may be taken over, and otherwise 0
    CLOCK = 2  # the id of the clock of its CPU time
    SIZE = 16  # against false sharing


class Header(NamedTuple, Generic[T]):
    """The start of an operation's record. It has ceil(count / per_item) * repeats items."""

    function: T
    counter: T  # the address of its count: a field of the step, or a word that one earlier operation writes
    per_item: T
    repeats: T


class Program:
    def __init__(self, operations: Sequence[list[int]], threads: int, keep: object = None) -> None:
        self._keep = keep  # the memory that the operations point into
        self.operations, self.records = len(operations), array("q")
        self.counted = {words[Header._fields.index("counter")] for words in operations}
        for words in operations:
            self.records.extend(words + [0] * (OPERATION_WORDS - len(words)))
        # For each operation: the items taken from each thread's share, then those done. Padded against false sharing.
        self.counters_width = len(operations) + 8
        self.counters = array("q", bytes(8 * (threads + 1) * self.counters_width))


def address(memory: "array[int]") -> int:
    """Arrays, not numpy's: a step pushes all code out of the processor's caches, and these have less of it."""
    return memory.buffer_info()[0]


def as_word(argument: Argument) -> int:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<f", argument), "little")
    return int(argument or 0)


def read_record(address: Value, kind: type[Record]) -> Record:
    words = address.as_pointer(I64)
    return kind._make(words[index] for index in range(len(kind._fields)))


class OperationCode(Code):
    """The `run` function of an operation."""

    def __init__(self, module: Any, target: Target) -> None:
        super().__init__(module, target, "run", 4)
        self.record, step, self.item, hand = self.arguments
        self._hand = hand.as_pointer(I64)
        self.step = read_record(step, Step[Value])
        self.count = read_record(self.record - 8 * len(Header._fields), Header[Value]).counter.as_pointer(I64)[0]

    def read(self, kind: type[Record]) -> Record:
        """The operation's next arguments."""
        arguments = read_record(self.record, kind)
        self.record += 8 * len(arguments)
        return arguments

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        """If this thread loses its core in here, another may run the item afresh. This one then returns at the end.

        Meanwhile later operations may overwrite what it reads. So it must write only to its stack, and take no address
        or count from any operation's output. What the item has written before must be safe to write again.
        """
        ticket = self._hand[Hand.TICKET]
        (self._hand + Hand.OFFER).atomic("xchg", ticket)
        yield
        with self.when((self._hand + Hand.OFFER).atomic("xchg", 0).differs(ticket)):
            self._hand[Hand.TICKET] = 0
            self.builder.ret_void()


def item_rows(code: OperationCode) -> Iterator[Value]:
    first = code.item * ROWS_PER_ITEM
    with code.loop(first, code.min(first + ROWS_PER_ITEM, code.count)) as row:
        yield row
