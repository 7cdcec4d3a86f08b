"""The threads that run programs.

Each thread works through its own share of an operation's items, then takes from the others' shares. Threads wait
for items, never for each other, so one that has lost its core holds up no more than the item in its hands.
"""

import os
import threading
import weakref
from array import array
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from kvferry.kernels.cpu import jit
from kvferry.kernels.cpu.emit import I8, I32, I64, VOID, Code, Pointer, Value
from kvferry.kernels.cpu.program import OPERATION_WORDS, Header, Program, Step, address, read_record
from kvferry.kernels.cpu.target import Target

SPINS = 2000  # before a waiting thread starts to offer its core to others
YIELDS = 2000  # before it sleeps: longer than Python takes between steps, as a virtual core is slow to wake
NAP_MICROSECONDS = 50


class Slot(IntEnum):
    """Words of the state that the threads share. Those from OPEN on change while threads run."""

    THREADS = 0
    WAKE_WRITER = 1  # a pipe that sleeping helpers read
    RECORDS = 2
    OPERATIONS = 3
    COUNTERS = 4
    COUNTERS_WIDTH = 5
    STEP = 6
    OPEN = 32  # the number of the run that helpers may join, or 0
    RUNS = 33
    INSIDE = 40  # helpers that are reading the program
    SLEEPERS = 48
    SIZE = 56


class ThreadPool:
    def __init__(self, target: Target, threads: int) -> None:
        self.threads = threads
        library = jit.load(thread_pool, target)
        self._lead = library.function("lead", 1)
        self._lock = threading.Lock()
        reader, writer = os.pipe()
        self._state = array("q", [threads, writer] + [0] * (Slot.SIZE - 2))
        self._address = address(self._state)
        for index in range(1, threads):
            arguments = (library.function("assist", 3), self._state, index, os.dup(reader))
            threading.Thread(target=_assist, args=arguments, name=f"kvferry-cpu-{index}", daemon=True).start()
        os.close(reader)
        self.close = weakref.finalize(self, os.close, writer)  # helpers leave at the pipe's end

    def counter(self, field: str) -> int:
        """The address of a field of the running step."""
        return self._address + 8 * (Slot.STEP + Step._fields.index(field))

    def run(self, program: Program, step: Step[int]) -> None:
        if not self.close.alive:
            raise RuntimeError("This engine has been closed.")
        with self._lock:
            tables = (address(program.records), program.operations, address(program.counters), program.counters_width)
            self._state[Slot.RECORDS : Slot.STEP + len(step)] = array("q", (*tables, *step))
            self._lead(self._address)


def _assist(assist: Callable[..., None], state: "array[int]", index: int, reader: int) -> None:
    try:
        assist(address(state), index, reader)
    finally:
        os.close(reader)


def thread_pool(module: Any, target: Target) -> None:
    for name, arguments, generate in (("work", 2, _work), ("lead", 1, _lead), ("assist", 3, _help)):
        code = Code(module, target, name, arguments)
        generate(code, code.arguments[0].as_pointer(I64))
        code.finish()


def _work(code: Code, state: Pointer) -> None:
    shared, me = code.arguments
    threads, width = state[Slot.THREADS], state[Slot.COUNTERS_WIDTH]
    with code.loop(0, state[Slot.OPERATIONS]) as operation:
        record = state[Slot.RECORDS] + operation * (8 * OPERATION_WORDS)
        header = read_record(record, Header[Value])
        items = (header.counter.as_pointer(I64)[0] + header.per_item - 1) // header.per_item * header.repeats
        counters = state[Slot.COUNTERS].as_pointer(I64) + operation
        finished = code.variable(0)
        with code.loop(0, threads) as turn:
            owner = (me + turn) % threads
            first, end = ((items * share + threads - 1) // threads for share in (owner, owner + 1))
            taken = counters + owner * width
            with code.repeat_while(lambda: first + taken.atomic_read() < end):
                item = first + taken.atomic("add", 1)
                with code.when(item < end):
                    code.call_address(header.function, record + 8 * len(header), shared + 8 * Slot.STEP, item)
                    finished.value += 1
        done = counters + threads * width
        with code.when(finished.value > 0):
            done.atomic("add", finished.value)
        wait_while(code, lambda: done.atomic_read() < items)


def _lead(code: Code, state: Pointer) -> None:
    with code.loop(0, (state[Slot.THREADS] + 1) * state[Slot.COUNTERS_WIDTH]) as index:
        state[Slot.COUNTERS].as_pointer(I64)[index] = 0
    state[Slot.RUNS] += 1
    (state + Slot.OPEN).atomic("xchg", state[Slot.RUNS])
    with code.loop(0, (state + Slot.SLEEPERS).atomic("xchg", 0)):
        code.call("write", I64, state[Slot.WAKE_WRITER].trunc(I32).ir, state.ir, I64(1))
    code.call("work", VOID, code.arguments[0].ir, I64(0))
    (state + Slot.OPEN).atomic("xchg", 0)
    wait_while(code, lambda: (state + Slot.INSIDE).atomic_read() > 0)


def _help(code: Code, state: Pointer) -> None:
    shared, me, reader = code.arguments
    joined, idle, alive = code.variable(0), code.variable(0), code.variable(1)

    def open_run() -> Value:
        return (state + Slot.OPEN).atomic_read()

    with code.repeat_while(lambda: alive.value.differs(0)):
        with code.when(open_run() > joined.value):
            # Announce first, then look again: the leader closes first, then waits for those inside.
            (state + Slot.INSIDE).atomic("add", 1)
            run = open_run()
            with code.when(run > 0):
                code.call("work", VOID, shared.ir, me.ir)
                joined.value = run
            (state + Slot.INSIDE).atomic("add", -1)
            idle.value = code.value(0)
        idle.value += 1
        _pause(code, idle.value)
        with code.when(idle.value > SPINS + YIELDS):
            (state + Slot.SLEEPERS).atomic("add", 1)
            with code.when(open_run() <= joined.value):
                alive.value = code.call("read", I64, reader.trunc(I32).ir, code.stack(I8, 1).ir, I64(1))
            idle.value = code.value(0)


def wait_while(code: Code, condition: Callable[[], Value]) -> None:
    """Spin, then yield, then nap. A napping thread's core can take over the thread that it waits for."""
    rounds = code.variable(0)
    with code.repeat_while(condition):
        rounds.value += 1
        _pause(code, rounds.value)
        with code.when(rounds.value > SPINS + YIELDS):
            code.call("usleep", I32, I32(NAP_MICROSECONDS))


def _pause(code: Code, rounds: Value) -> None:
    if code.target.is_arm:
        code.call("llvm.aarch64.hint", VOID, I32(1))
    else:
        code.call("llvm.x86.sse2.pause", VOID)
    with code.when(rounds > SPINS):
        code.call("sched_yield", I32)
