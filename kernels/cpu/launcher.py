"""Runs operations at once, or records a whole forward pass to replay it in one call."""

import ctypes
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.adapters import NO_ADAPTER
from kvferry.kernels.contract import Forward, Head
from kvferry.kernels.cpu import jit
from kvferry.kernels.cpu.pool import ThreadPool
from kvferry.kernels.cpu.program import Argument, Header, Program, Step, as_word
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.operands import Batch, Ints
from kvferry.kernels.pages import zeroed

SPAN_ROWS = 32  # enough queries to repay the widening of their keys and values
ADAPTER_ROWS = 24  # of a block that shares an adapter
NO_STEP = Step[int]._make([0] * len(Step._fields))


class Launcher:
    def __init__(self, target: Target, threads: int) -> None:
        self.target = target
        self.pool = ThreadPool(target, threads)
        self._recording: _Recording | None = None

    def by_rows(self, kernel: jit.Generator, *variant: Hashable, per_item: int, repeats: int = 1) -> Header[int]:
        return Header(jit.load(kernel, self.target, *variant).entry, self.pool.counter("rows"), per_item, repeats)

    def by_spans(self, kernel: jit.Generator, *variant: Hashable, repeats: int) -> Header[int]:
        return Header(jit.load(kernel, self.target, *variant).entry, self.pool.counter("spans"), 1, repeats)

    def by_sequences(self, kernel: jit.Generator, *variant: Hashable, repeats: int) -> Header[int]:
        return Header(jit.load(kernel, self.target, *variant).entry, self.pool.counter("sequences"), 1, repeats)

    def by_adapters(self, kernel: jit.Generator, *variant: Hashable, repeats: int) -> Header[int]:
        counter = self.pool.counter("adapter_block_count")
        return Header(jit.load(kernel, self.target, *variant).entry, counter, 1, repeats)

    def by_count(
        self, count: Tensor, kernel: jit.Generator, *variant: Hashable, per_item: int = 1, repeats: int = 1
    ) -> Header[int]:
        """An earlier operation writes the count. No other may, as a thread that lags behind still reads it."""
        self.keep(count)
        return Header(jit.load(kernel, self.target, *variant).entry, count.data_ptr(), per_item, repeats)

    def keep(self, memory: object) -> None:
        """Keep alive what an operation reaches other than through its arguments."""
        if self._recording:
            self._recording.memory.append(memory)

    def output(self, rows: int, width: int) -> Tensor:
        return self._recording.buffer(width) if self._recording else torch.empty(rows, width, dtype=torch.float32)

    def launch(self, header: Header[int], arguments: tuple[Argument, ...], over: Batch | int) -> None:
        """Run or record one operation, over a batch or a number of rows."""
        words = [*header, *map(as_word, arguments)]
        if self._recording:
            self._recording.operations.append(words)
            self._recording.memory += [argument.detach() for argument in arguments if isinstance(argument, Tensor)]
        else:
            self._run(Program([words], self.pool.threads), over)

    def compile(self, forward: Forward, max_rows: int) -> Forward:
        nothing = np.zeros(0, np.int32)
        program, result = self._record(lambda: forward(Batch(nothing, nothing, nothing, nothing)), max_rows)

        def replay(batch: Batch) -> Tensor:
            rows = result(batch.rows)
            self._run(program, batch)
            return rows

        return replay

    def compile_head(self, head: Head, width: int, max_rows: int) -> Head:
        given = zeroed((max_rows, width), torch.float32)
        program, result = self._record(lambda: head(given), max_rows)

        def replay(hidden: Tensor) -> Tensor:
            count, columns = hidden.shape
            assert columns == width
            rows = result(count)
            ctypes.memmove(given.data_ptr(), hidden.data_ptr(), 4 * count * width)
            self._run(program, count)
            return rows

        return replay

    def _record(self, work: Callable[[], Tensor], max_rows: int) -> tuple[Program, Callable[[int], Tensor]]:
        """Also gives the first rows of its result."""
        recording = self._recording = _Recording(max_rows)
        try:
            result = work()
        finally:
            self._recording = None

        @cache
        def first_rows(count: int) -> Tensor:
            if count > max_rows:
                raise ValueError(f"The batch has {count} rows, but the pass was compiled for {max_rows}.")
            return result[:count]

        return Program(recording.operations, self.pool.threads, keep=recording.memory), first_rows

    def _run(self, program: Program, over: Batch | int) -> None:
        if not (over if isinstance(over, int) else over.rows):
            return None  # no operation would write its count, and those after it would go by the last run's
        if isinstance(over, int):
            return self.pool.run(program, NO_STEP._replace(rows=over))
        spans = over.starts
        if over.rows >= len(over.starts):  # some sequence has several rows
            edges = over.starts.tolist()
            cuts = [row for first, end in pairwise(edges) for row in range(first, end, SPAN_ROWS)]
            spans = np.array([*cuts, over.rows], np.int32)
        given = (spans, over.token_ids, over.positions, over.sequence_of_row, over.tables)
        arrays = [np.ascontiguousarray(array, np.int32) for array in given]
        addresses = (array.ctypes.data for array in arrays)
        of_state = _state_arrays(over) if self.pool.counter("sequences") in program.counted else ()
        more = [array.ctypes.data for array in of_state] or [0, 0, 0]
        of_adapters = () if over.adapter_slots is None else _adapter_arrays(over.adapter_slots[over.sequence_of_row])
        more += [*(array.ctypes.data for array in of_adapters), len(of_adapters[-1])] if of_adapters else (0, 0, 0, 0)
        self.pool.run(program, Step._make((over.rows, len(spans) - 1, *addresses, *over.tables.shape[1:], *more)))


def _state_arrays(batch: Batch) -> list[Ints]:
    sources, targets = batch.state_sources, batch.state_targets
    assert sources is not None and targets is not None
    assert (sources.shape, targets.shape) == (batch.tables.shape[1:2], (2, batch.rows))
    return [np.ascontiguousarray(array, np.int32) for array in (batch.starts, sources, targets)]


def _adapter_arrays(slot_of_row: Ints) -> list[Ints]:
    """Rows that share an adapter go through it together, whichever sequences they are of."""
    blocks, end = [], 0
    for slot, count in sorted(Counter(slot_of_row.tolist()).items()):
        start, end = end, end + count
        if slot != NO_ADAPTER:
            blocks += [(slot, first, min(first + ADAPTER_ROWS, end)) for first in range(start, end, ADAPTER_ROWS)]
    return [np.ascontiguousarray(array, np.int32) for array in (slot_of_row, slot_of_row.argsort(), blocks)]


class _Recording:
    def __init__(self, max_rows: int) -> None:
        self.operations: list[list[int]] = []
        self.memory: list[object] = []  # whatever the recorded addresses point into
        self._max_rows = max_rows
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)

    def buffer(self, width: int) -> Tensor:
        """Once the forward pass lets go of a buffer, a later operation may have it."""
        spare = self._spare[width]
        memory = spare.pop() if spare else zeroed((self._max_rows, width), torch.float32, huge_pages=True)
        alias = memory.detach()
        weakref.finalize(alias, spare.append, memory)
        return alias
