"""The threads that run programs.

Each thread works through its own share of an operation's items, then takes from the others' shares. Threads wait
for items, never for each other. If one loses its core in the middle of an item, another runs that item afresh.
"""

import os
import threading
import time
import weakref
from array import array
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from kvferry.kernels.cpu import jit
from kvferry.kernels.cpu.emit import I8, I32, I64, VOID, Code, Pointer, Value
from kvferry.kernels.cpu.program import OPERATION_WORDS, Hand, Header, Program, Step, address, read_record
from kvferry.kernels.cpu.target import Target

SPINS = 2000  # before a waiting thread starts to offer its core to others
YIELDS = 2000  # before it sleeps: longer than Python takes between steps, as a virtual core is slow to wake
NAP_MICROSECONDS = 50
LOOK_EVERY = 128  # spins of a waiting thread, between its looks at whether another still runs
# A ticket has its operation, the items that its thread has done but not yet reported, and its item plus one.
FIELD_BITS, MOST_OPERATIONS = 24, 1 << 15


class Slot(IntEnum):
    """Words of the state that the threads share. Those from OPEN on change while threads run."""

    THREADS = 0
    WAKE_WRITER = 1  # a pipe that sleeping helpers read
    RECORDS = 2
    OPERATIONS = 3
    COUNTERS = 4
    COUNTERS_WIDTH = 5
    HANDS = 6  # the address of each thread's `Hand`
    TAKES_OVER = 7
    STEP = 8
    OPEN = 32  # the number of the run that helpers may join, or 0
    RUNS = 33
    INSIDE = 40  # helpers that are reading the program
    SLEEPERS = 48
    TAKEN_OVER = 56  # items so far
    SIZE = 64


class ThreadPool:
    def __init__(self, target: Target, threads: int) -> None:
        self.threads = threads
        library = jit.load(thread_pool, target)
        self._lead = library.function("lead", 1)
        self._lock = threading.Lock()
        reader, writer = os.pipe()
        self._state = array("q", [threads, writer] + [0] * (Slot.SIZE - 2))
        self._hands = array("q", bytes(8 * Hand.SIZE * threads))
        self._state[Slot.HANDS], self._state[Slot.TAKES_OVER] = address(self._hands), _has_fine_cpu_clocks()
        self._address = address(self._state)
        for index in range(1, threads):
            arguments = (library.function("assist", 3), self._state, self._hands, index, os.dup(reader))
            threading.Thread(target=_assist, args=arguments, name=f"kvferry-cpu-{index}", daemon=True).start()
        os.close(reader)
        self.close = weakref.finalize(self, os.close, writer)  # helpers leave at the pipe's end

    @property
    def taken_over(self) -> int:
        return self._state[Slot.TAKEN_OVER]

    def counter(self, field: str) -> int:
        """The address of a field of the running step."""
        return self._address + 8 * (Slot.STEP + Step._fields.index(field))

    def run(self, program: Program, step: Step[int]) -> None:
        if not self.close.alive:
            raise RuntimeError("This engine has been closed.")
        with self._lock:
            tables = (address(program.records), program.operations, address(program.counters), program.counters_width)
            self._state[Slot.RECORDS : Slot.HANDS] = array("q", tables)
            self._state[Slot.STEP : Slot.STEP + len(step)] = array("q", step)
            self._hands[Hand.CLOCK] = time.pthread_getcpuclockid(threading.get_ident())
            self._lead(self._address)


def _has_fine_cpu_clocks() -> bool:
    """In a sandbox such as gVisor they tick in milliseconds, and every thread would seem to have lost its core."""
    return len({time.thread_time_ns() for _ in range(8)}) == 8


def _assist(assist: Callable[..., None], state: "array[int]", hands: "array[int]", index: int, reader: int) -> None:
    hands[index * Hand.SIZE + Hand.CLOCK] = time.pthread_getcpuclockid(threading.get_ident())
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
    with code.loop(0, state[Slot.OPERATIONS]) as number:
        operation = _Operation(code, state, number)
        operation.run_shares()
        wait_while(code, operation.is_unfinished, operation.take_over)


class _Operation:
    """One thread's part in an operation."""

    def __init__(self, code: Code, state: Pointer, number: Value) -> None:
        self.code, self.state, self.number, self.me = code, state, number, code.arguments[1]
        self.threads, self.width = state[Slot.THREADS], state[Slot.COUNTERS_WIDTH]
        self.record = state[Slot.RECORDS] + number * (8 * OPERATION_WORDS)
        header = self.header = read_record(self.record, Header[Value])
        self.items = (header.counter.as_pointer(I64)[0] + header.per_item - 1) // header.per_item * header.repeats
        self.counters = state[Slot.COUNTERS].as_pointer(I64) + number
        self.done = self.counters + self.threads * self.width
        self.unreported = code.variable(0)

    def run_shares(self) -> None:
        code, threads = self.code, self.threads
        with code.loop(0, threads) as turn:
            owner = (self.me + turn) % threads
            first, end = ((self.items * share + threads - 1) // threads for share in (owner, owner + 1))
            taken = self.counters + owner * self.width
            with code.repeat_while(lambda: first + taken.atomic_read() < end):
                item = first + taken.atomic("add", 1)
                with code.when(item < end):
                    self._run(item)
        self._report()

    def is_unfinished(self) -> Value:
        return self.done.atomic_read() < self.items

    def take_over(self, rounds: Value) -> None:
        """From a thread whose CPU time stands still: its item, and the reporting of those that it has done."""
        code, field = self.code, (1 << FIELD_BITS) - 1
        fits = (self.items < field) & (self.number < MOST_OPERATIONS) & self.state[Slot.TAKES_OVER].differs(0)
        with code.when((rounds % LOOK_EVERY).equals(0) & fits):
            other = self._hand((self.me + 1 + rounds // LOOK_EVERY % code.max(self.threads - 1, 1)) % self.threads)
            ticket = (other + Hand.OFFER).atomic_read()
            with (
                code.when(ticket.differs(0) & (ticket >> 2 * FIELD_BITS).equals(self.number)),
                code.when(self._cpu_time(other).equals(self._cpu_time(other))),
                code.when((other + Hand.OFFER).replace_if(ticket, 0)),
            ):
                (self.state + Slot.TAKEN_OVER).atomic("add", 1)
                self.unreported.value = ticket >> FIELD_BITS & field
                self._run((ticket & field) - 1)
                self._report()

    def _run(self, item: Value) -> None:
        code, hand = self.code, self._hand(self.me)
        hand[Hand.TICKET] = (self.number << FIELD_BITS | self.unreported.value) << FIELD_BITS | item + 1
        arguments = (self.record + 8 * len(self.header), self.state.address + 8 * Slot.STEP, item, hand.address)
        code.call_address(self.header.function, *arguments)
        self.unreported.value = code.select(hand[Hand.TICKET].equals(0), 0, self.unreported.value + 1)

    def _report(self) -> None:
        with self.code.when(self.unreported.value > 0):
            self.done.atomic("add", self.unreported.value)

    def _hand(self, thread: Value) -> Pointer:
        return self.state[Slot.HANDS].as_pointer(I64) + thread * Hand.SIZE

    def _cpu_time(self, hand: Pointer) -> Value:
        """The nanoseconds of its last second."""
        result = self.code.stack(I64, 2)
        self.code.call("clock_gettime", I32, hand[Hand.CLOCK].trunc(I32).ir, result.ir)
        return result[1]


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


def wait_while(code: Code, condition: Callable[[], Value], meanwhile: Callable[[Value], None] | None = None) -> None:
    """Spin, then yield, then nap. A napping thread's core can take over the thread that it waits for."""
    rounds = code.variable(0)
    with code.repeat_while(condition):
        rounds.value += 1
        if meanwhile:
            meanwhile(rounds.value)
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
