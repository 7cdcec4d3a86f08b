"""The gated delta net, from its convolution to its gated norm. An item is one key head of one sequence.

The recurrence goes token by token in prefill too, so the bits can't depend on how a prompt is chunked. The columns of
a head's state don't affect each other. A strip of them therefore goes through many tokens in the first-level cache.
"""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import CACHE_LINE, F32, I32, Pointer, Value
from kvferry.kernels.cpu.program import OperationCode, T
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.operands import L2_EPS

BLOCK_ROWS = 32  # that are convolved, and then go through the recurrence together


class HeadShape(NamedTuple):
    """Of one key head."""

    key_dim: int
    value_dim: int
    values_per_key: int
    conv_kernel: int


class DeltaArguments(NamedTuple, Generic[T]):
    projected: T
    result: T
    key_heads: T
    states: T  # this layer's, in the first slot
    slot_stride: T
    conv: T
    decay_rate: T
    decay_bias: T
    norm: T
    eps: T


def delta_net(module: Any, target: Target, shape: HeadShape) -> None:
    code = OperationCode(module, target)
    _DeltaNet(code, shape).generate()
    code.finish()


class _Strip(NamedTuple):
    """Some columns of one value head's state."""

    head: Value  # within the key head
    column: Value | int
    masks: list[Value | None]  # one for each vector


class _DeltaNet:
    def __init__(self, code: OperationCode, shape: HeadShape) -> None:
        self.code, self.shape = code, shape
        self.given = given = code.read(DeltaArguments[Value])
        sequence, self.key_head = code.item // given.key_heads, code.item % given.key_heads
        starts = code.step.sequence_starts.as_pointer(I32)
        self.first_row, self.end_row = starts[sequence], starts[sequence + 1]
        self.source = code.step.state_sources.as_pointer(I32)[sequence]

        self.values = shape.values_per_key * shape.value_dim
        self.channels = 2 * shape.key_dim + self.values
        self.history = (shape.conv_kernel - 1) * self.channels
        self.head_size = self.history + shape.key_dim * self.values
        self.all_keys, self.all_values = given.key_heads * shape.key_dim, given.key_heads * self.values
        self.all_channels = self.all_keys * 2 + self.all_values
        self.value_heads = given.key_heads * shape.values_per_key

        self.width = code.target.registers // 8 * code.lanes  # of a strip, whose vectors take three registers each
        self.padded = -(-shape.value_dim // self.width) * self.width
        self.state = code.stack(F32, shape.values_per_key * self.padded * shape.key_dim)  # [head, strip, key, column]
        # For each row of the block.
        self.inputs = code.stack(F32, self.history + BLOCK_ROWS * self.channels)  # after those of the rows before it
        self.mixed = code.stack(F32, BLOCK_ROWS * self.channels)
        self.decays, self.strengths = (code.stack(F32, BLOCK_ROWS * shape.values_per_key) for _ in range(2))

    def generate(self) -> None:
        code = self.code
        self._begin()
        with code.loop(self.first_row, self.end_row, BLOCK_ROWS) as self.block:
            self.count = code.min(self.end_row - self.block, BLOCK_ROWS)
            with code.loop(0, self.count) as row:
                self._gather(row)
            with code.loop(0, self.count) as row:
                self._convolve(row)
                self._find_gates(row)
            with code.loop(0, self.shape.values_per_key) as head:
                for strip in self._strips(head):
                    self._recur(strip)
            with code.loop(0, self.count) as row, code.loop(0, self.shape.values_per_key) as head:
                self._finish(row, head)
            _copy(self.inputs + self.count * self.channels, self.inputs, self.history)
            self.slot.value = self._target(0, self.count - 1)

    def _begin(self) -> None:
        code = self.code
        self.slot = code.variable(self.source)  # where the state is before the block, or -1 for `self.state`
        self.ahead = code.variable((self._in_slot(code.max(self.source, 0)) + self.head_size).address)
        with code.when(self.source >= 0):
            _copy(self._in_slot(self.source), self.inputs, self.history)
        with code.when(self.source < 0):
            state_size = self.shape.values_per_key * self.padded * self.shape.key_dim
            for memory, size in ((self.inputs, self.history), (self.state, state_size)):
                for at, mask in code.vectors(size):
                    (memory + at).store(code.spread(0.0), mask)

    def _in_slot(self, slot: Value) -> Pointer:
        return self.given.states.as_pointer(F32) + (slot * self.given.slot_stride + self.key_head * self.head_size)

    def _target(self, which: int, row: Value) -> Value:
        step = self.code.step
        return step.state_targets.as_pointer(I32)[step.rows * which + self.block + row]

    def _projected(self, row: Value) -> Pointer:
        width = self.all_channels + self.all_values + self.value_heads * 2
        return self.given.projected.as_pointer(F32) + (self.block + row) * width

    def _parts(self) -> list[tuple[int, Value, int]]:
        """Of q, k and v: where each starts among this head's channels and among all, and its length."""
        dim, head = self.shape.key_dim, self.key_head
        values = (2 * dim, self.all_keys * 2 + head * self.values, self.values)
        return [(0, head * dim, dim), (dim, self.all_keys + head * dim, dim), values]

    def _gather(self, row: Value) -> None:
        for own, start, length in self._parts():
            _copy(self._projected(row) + start, self.inputs + (row * self.channels + self.history + own), length)
        for which in range(2):
            target = self._target(which, row)
            with self.code.when(target >= 0):
                _copy(self.inputs + (row + 1) * self.channels, self._in_slot(target), self.history)

    def _convolve(self, row: Value) -> None:
        code, dim = self.code, self.shape.key_dim
        inputs, mixed = (each + row * self.channels for each in (self.inputs, self.mixed))
        for own, start, length in self._parts():
            for at, mask in code.vectors(length):
                total = code.spread(0.0)
                for tap in range(self.shape.conv_kernel):
                    weights = self.given.conv.as_pointer(F32) + (self.all_channels * tap + start + at)
                    total = code.fma((inputs + (at + tap * self.channels + own)).load(mask), weights.load(mask), total)
                (mixed + (at + own)).store(numerics.activate(total, "silu"), mask)
        for vector, size in ((mixed, dim**-0.5), (mixed + dim, 1.0)):
            factor = size / code.intrinsic("sqrt", numerics.total(vector, dim, about=code.value(0.0)) + L2_EPS)
            for at, mask in code.vectors(dim):
                (vector + at).store((vector + at).load(mask) * factor, mask)

    def _find_gates(self, row: Value) -> None:
        code, given, heads = self.code, self.given, self.shape.values_per_key
        gates = self._projected(row) + (self.all_channels + self.all_values)
        with code.loop(0, heads) as head:
            number = self.key_head * heads + head
            rate, bias = (each.as_pointer(F32)[number] for each in (given.decay_rate, given.decay_bias))
            exponent = rate * numerics.softplus(gates[self.value_heads + number] + bias) * -1.0
            # Zero far down, where the state would turn subnormal and slow.
            self.decays[row * heads + head] = code.select(exponent < -60.0, 0.0, numerics.exp(exponent))
            self.strengths[row * heads + head] = numerics.sigmoid(gates[number])

    def _strips(self, head: Value) -> Iterator[_Strip]:
        code, dim = self.code, self.shape.value_dim
        whole = dim - dim % self.width
        with code.loop(0, whole, self.width) as column:
            yield _Strip(head, column, [None] * (self.width // code.lanes))
        if whole < dim:
            yield _Strip(head, whole, [code.lane_numbers(at) < dim for at in range(whole, dim, code.lanes)])

    def _place(self, strip: _Strip, slot: Value) -> tuple[Pointer, Value]:
        """The strip in a slot, or for -1 in this thread's own memory, and the distance between its rows."""
        code, shape = self.code, self.shape
        stored = self._in_slot(slot) + (strip.head * (shape.key_dim * shape.value_dim) + self.history + strip.column)
        own = self.state + (strip.head * self.padded + strip.column) * shape.key_dim
        start = code.select(slot >= 0, stored.address, own.address)
        return start.as_pointer(F32), code.select(slot >= 0, shape.value_dim, self.width)

    def _recur(self, strip: _Strip) -> None:
        """One pass over the strip for each row: it updates the state, and multiplies that by q and by the next k.

        The state is written straight to a row's first target, and the next row reads it from there.
        """
        code, dim, heads = self.code, self.shape.key_dim, self.shape.values_per_key
        vectors = [(number * code.lanes, mask) for number, mask in enumerate(strip.masks)]
        recalled = [code.variable(code.spread(0.0)) for _ in vectors]  # k @ S
        old, old_stride = self._place(strip, self.slot.value)
        with code.loop(0, dim) as at:
            self._prefetch(self.block.equals(self.first_row))
            for total, (offset, mask) in zip(recalled, vectors, strict=True):
                total.value = code.fma(self.mixed[at + dim], (old + (at * old_stride + offset)).load(mask), total.value)

        slot = code.variable(self.slot.value)
        with code.loop(0, self.count) as row:
            query = self.mixed + row * self.channels
            key, next_key = query + dim, self.mixed + (code.min(row + 1, self.count - 1) * self.channels + dim)
            value = query + (strip.head * self.shape.value_dim + 2 * dim + strip.column)
            decay, strength = self.decays[row * heads + strip.head], self.strengths[row * heads + strip.head]
            changes, results = [], [code.variable(code.spread(0.0)) for _ in vectors]
            for total, (offset, mask) in zip(recalled, vectors, strict=True):
                changes.append(((value + offset).load(mask) - total.value * decay) * strength)
                total.value = code.spread(0.0)
            old, old_stride = self._place(strip, slot.value)
            slot.value = self._target(0, row)
            new, new_stride = self._place(strip, slot.value)
            with code.loop(0, dim) as at:
                self._prefetch((self.block + row).equals(self.first_row))
                k, q, next_k = key[at], query[at], next_key[at]
                for number, (offset, mask) in enumerate(vectors):
                    state = code.fma(k, changes[number], (old + (at * old_stride + offset)).load(mask) * decay)
                    (new + (at * new_stride + offset)).store(state, mask)
                    results[number].value = code.fma(q, state, results[number].value)
                    recalled[number].value = code.fma(next_k, state, recalled[number].value)
            for result, (offset, mask) in zip(results, vectors, strict=True):
                (value + offset).store(result.value, mask)  # in the place of v, which has served

            with code.when(self._target(1, row) >= 0):
                copy, stride = self._place(strip, self._target(1, row))
                with code.loop(0, dim) as at:
                    for offset, mask in vectors:
                        (copy + (at * stride + offset)).store((new + (at * new_stride + offset)).load(mask), mask)

    def _prefetch(self, advancing: Value) -> None:
        """The two passes of a sequence's first row fetch the next key head's state, which is the next item's."""
        share = 4 * self.width // 2
        for line in range(0, share, CACHE_LINE):
            (self.ahead.value + line).as_pointer(F32).prefetch()
        self.ahead.value += self.code.select(advancing, share, 0)

    def _finish(self, row: Value, head: Value) -> None:
        code, given, dim = self.code, self.given, self.shape.value_dim
        x = self.mixed + (row * self.channels + 2 * self.shape.key_dim + head * dim)
        column = self.key_head * self.values + head * dim
        gate = self._projected(row) + (self.all_channels + column)
        y = given.result.as_pointer(F32) + ((self.block + row) * self.all_values + column)
        factor = numerics.inverse_rms(x, code.value(dim), code.value(0.0), given.eps.as_float())
        for at, mask in code.vectors(dim):
            normed = (x + at).load(mask) * factor * (given.norm.as_pointer(F32) + at).load(mask)
            (y + at).store(normed * numerics.activate((gate + at).load(mask), "silu"), mask)


def _copy(source: Pointer, target: Pointer, count: int) -> None:
    """Front to back, so the target may overlap a later source."""
    for at, mask in source.code.vectors(count):
        (target + at).store((source + at).load(mask), mask)
