"""Write LLVM functions with Python operators.

Python runs once, while the code is generated: a Python `for` unrolls, and `Code.loop` is a loop at run time.
No operation carries a fast-math flag, so LLVM keeps every sum in the order it is written.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from llvmlite.ir import IRBuilder

from kvferry.kernels.cpu.target import Target

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, VOID, POINTER = ir.HalfType(), ir.FloatType(), ir.VoidType(), ir.PointerType()
CACHE_LINE = 64

Type: TypeAlias = Any  # llvmlite has no annotations
Operand: TypeAlias = "Value | int | float"


def _arithmetic(on_ints: Any, on_floats: Any = None, flipped: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        left, right = self.code.matched(*((other, self) if flipped else (self, other)))
        instruction = on_floats if self.is_float else on_ints
        return Value(self.code, instruction(self.code.builder, left.ir, right.ir))

    return method


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        left, right = self.code.matched(self, other)
        compare = self.code.builder.fcmp_ordered if self.is_float else self.code.builder.icmp_signed
        return Value(self.code, compare(symbol, left.ir, right.ir))

    return method


def _conversion(instruction: Any) -> Callable[[Value, Type], Value]:
    def method(self: Value, element: Type) -> Value:
        kind = ir.VectorType(element, self.ir.type.count) if self.is_vector else element
        return Value(self.code, instruction(self.code.builder, self.ir, kind))

    return method


class Value:
    """A scalar or a vector. Scalars and Python numbers are spread to match a vector."""

    def __init__(self, code: Code, value: Any) -> None:
        self.code, self.ir = code, value
        self.is_vector = isinstance(value.type, ir.VectorType)
        self.element: Type = value.type.element if self.is_vector else value.type
        self.is_float: bool = self.element in (F16, F32)

    __add__ = __radd__ = _arithmetic(IRBuilder.add, IRBuilder.fadd)
    __mul__ = __rmul__ = _arithmetic(IRBuilder.mul, IRBuilder.fmul)
    __sub__ = _arithmetic(IRBuilder.sub, IRBuilder.fsub)
    __rsub__ = _arithmetic(IRBuilder.sub, IRBuilder.fsub, flipped=True)
    __truediv__, __rtruediv__ = _arithmetic(None, IRBuilder.fdiv), _arithmetic(None, IRBuilder.fdiv, flipped=True)
    __floordiv__, __mod__ = _arithmetic(IRBuilder.udiv), _arithmetic(IRBuilder.urem)  # of numbers that aren't negative
    __and__, __or__, __xor__ = _arithmetic(IRBuilder.and_), _arithmetic(IRBuilder.or_), _arithmetic(IRBuilder.xor)
    __lshift__, __rshift__ = _arithmetic(IRBuilder.shl), _arithmetic(IRBuilder.lshr)
    shift_signed = _arithmetic(IRBuilder.ashr)
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")
    # LLVM's conversions, applied to each lane.
    bitcast, trunc = _conversion(IRBuilder.bitcast), _conversion(IRBuilder.trunc)
    zext, sext = _conversion(IRBuilder.zext), _conversion(IRBuilder.sext)
    sitofp, uitofp = _conversion(IRBuilder.sitofp), _conversion(IRBuilder.uitofp)
    fpext, fptrunc = _conversion(IRBuilder.fpext), _conversion(IRBuilder.fptrunc)

    def __bool__(self) -> bool:
        raise TypeError("A generated value is only known at run time: use Code.when or Code.select.")

    def viewed_as(self, element: Type) -> Value:
        """A vector of integers as one of wider or narrower ones, with the same bits."""
        kind = ir.VectorType(element, self.ir.type.count * self.element.width // element.width)
        return Value(self.code, self.code.builder.bitcast(self.ir, kind))

    def as_float(self) -> Value:
        """The float in the low half of a 64-bit argument."""
        return self.trunc(I32).bitcast(F32)

    def as_pointer(self, element: Type) -> Pointer:
        return Pointer(self.code, self.code.builder.inttoptr(self.ir, POINTER), element)

    def lane(self, index: int) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.ir, I32(index)))

    def any_above(self, limit: Operand) -> Value:
        lanes = self.code.builder.bitcast((self > limit).ir, ir.IntType(self.ir.type.count))
        return Value(self.code, lanes).differs(0)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes pairwise, in a fixed order."""
        code, value, count = self.code, self, self.ir.type.count
        while count > 1:
            count //= 2
            halves = (code.constants(range(start, start + count), I32).ir for start in (0, count))
            value = combine(*(Value(code, code.builder.shuffle_vector(value.ir, value.ir, half)) for half in halves))
        return value.lane(0)


class Pointer:
    """An address that counts in elements. Indexing reads and writes scalars; `load` and `store` move vectors."""

    def __init__(self, code: Code, address: Any, element: Type) -> None:
        self.code, self.ir, self.element = code, address, element

    def __add__(self, offset: Value | int) -> Pointer:
        moved = self.code.builder.gep(self.ir, [self.code.value(offset).ir], source_etype=self.element)
        return Pointer(self.code, moved, self.element)

    def __getitem__(self, index: Value | int) -> Value:
        """Integers come back 64 bits wide, ready for address arithmetic."""
        value = Value(self.code, self.code.builder.load((self + index).ir, typ=self.element))
        return value.sext(I64) if self.element in (I16, I32) else value

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        self.code.builder.store(self.code.value(value, self.element).ir, (self + index).ir)

    @property
    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.ir, I64))

    def of(self, element: Type) -> Pointer:
        return Pointer(self.code, self.ir, element)

    def load(self, mask: Value | None = None) -> Value:
        """Lanes outside the mask read as zero."""
        kind = ir.VectorType(self.element, self.code.lanes)
        if mask is None:
            return Value(self.code, self.code.builder.load(self.ir, typ=kind, align=1))
        return self.code.call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, self.ir, I32(1), mask.ir, kind(None))

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.code.builder.store(value.ir, self.ir, align=1)
        else:
            self.code.call(f"llvm.masked.store.{_suffix(value.ir.type)}.p0", VOID, value.ir, self.ir, I32(1), mask.ir)

    def prefetch(self, level: int = 2) -> None:
        """Start reading this line into the first- or second-level cache. The address need not be valid."""
        self.code.call("llvm.prefetch.p0", VOID, self.ir, I32(0), I32(4 - level), I32(1))

    def atomic_read(self) -> Value:
        return Value(self.code, self.code.builder.load_atomic(self.ir, "seq_cst", 8, typ=I64))

    def atomic(self, operation: str, operand: Value | int) -> Value:
        """`add` or `xchg`. Returns what was there before."""
        before = self.code.builder.atomic_rmw(operation, self.ir, self.code.value(operand).ir, "seq_cst")
        return Value(self.code, before)

    def replace_if(self, expected: Value, new: int) -> Value:
        """An atomic compare-and-swap. Returns whether it took place."""
        pair = self.code.builder.cmpxchg(self._typed(), expected.ir, I64(new), "seq_cst")
        return Value(self.code, self.code.builder.extract_value(pair, 1))

    def _typed(self) -> Any:
        return self.code.builder.inttoptr(self.address.ir, I64.as_pointer())  # llvmlite's cmpxchg wants a pointee


class Variable:
    """A value that changes inside a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, code: Code, initial: Operand) -> None:
        first = code.value(initial)
        self.code, self.type = code, first.ir.type
        self.slot = code.stack(self.type, 1).ir
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self.code, self.code.builder.load(self.slot, typ=self.type))

    @value.setter
    def value(self, new: Value) -> None:
        self.code.builder.store(new.ir, self.slot)


class Code:
    """One function that takes 64-bit integers and returns nothing."""

    def __init__(self, module: Any, target: Target, name: str, arguments: int) -> None:
        self.module, self.target, self.lanes = module, target, target.lanes
        self.function = ir.Function(module, ir.FunctionType(VOID, [I64] * arguments), name)
        self.arguments = [Value(self, argument) for argument in self.function.args]
        self._entry, self._body = self.function.append_basic_block(), self.function.append_basic_block()
        self.builder = IRBuilder(self._body)

    def finish(self) -> None:
        self.builder.ret_void()
        IRBuilder(self._entry).branch(self._body)

    def value(self, operand: Operand, element: Type = None) -> Value:
        if isinstance(operand, Value):
            return operand
        element = element or (F32 if isinstance(operand, float) else I64)
        return Value(self, element(float(operand) if element == F32 else operand))

    def spread(self, operand: Operand, lanes: int = 0) -> Value:
        scalar, lanes = self.value(operand), lanes or self.lanes
        if scalar.is_vector:
            return scalar
        blank = ir.VectorType(scalar.element, lanes)(ir.Undefined)
        first = self.builder.insert_element(blank, scalar.ir, I32(0))
        return Value(self, self.builder.shuffle_vector(first, blank, ir.VectorType(I32, lanes)(None)))

    def matched(self, *operands: Operand) -> list[Value]:
        known = [operand for operand in operands if isinstance(operand, Value)]
        values = [self.value(operand, known[0].element if known else None) for operand in operands]
        lanes = max((value.ir.type.count for value in known if value.is_vector), default=0)
        return [self.spread(value, lanes) for value in values] if lanes else values

    def constants(self, numbers: Sequence[int], element: Type) -> Value:
        return Value(self, ir.VectorType(element, len(numbers))(list(numbers)))

    def lane_numbers(self, first: Value | int = 0) -> Value:
        """first, first + 1, ... as 32-bit integers."""
        return self.constants(range(self.lanes), I32) + self.value(first).trunc(I32)

    def select(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        options = self.matched(then, otherwise)
        if condition.is_vector:
            options = [self.spread(option, condition.ir.type.count) for option in options]
        return Value(self, self.builder.select(condition.ir, *(option.ir for option in options)))

    def min(self, first: Value, second: Operand) -> Value:
        return self.select(first < second, first, second)

    def max(self, first: Value, second: Operand) -> Value:
        return self.select(first > second, first, second)

    def fma(self, first: Operand, second: Operand, addend: Operand) -> Value:
        a, b, c = self.matched(first, second, addend)
        return self.intrinsic("fma", a, b, c) if self.target.has_fma else a * b + c

    def pin(self, vector: Value) -> Value:
        """The same vector, in a register at this point. LLVM moves no load or other pin across it."""
        kind = ir.FunctionType(vector.ir.type, [vector.ir.type])
        constraints = f"={'w' if self.target.is_arm else 'v'},0,~{{memory}}"
        return Value(self, self.builder.asm(kind, "", constraints, [vector.ir], side_effect=True))

    def flush(self, memory: Pointer) -> None:
        """Makes later loads of this memory real. LLVM would keep what was stored there in registers."""
        self.builder.asm(ir.FunctionType(VOID, [POINTER]), "", "X,~{memory}", [memory.ir], side_effect=True)

    def intrinsic(self, name: str, *values: Value) -> Value:
        kind = values[0].ir.type
        return self.call(f"llvm.{name}.{_suffix(kind)}", kind, *(value.ir for value in values))

    def call(self, name: str, result: Type, *arguments: Any) -> Value:
        """Call an intrinsic, the C library or an earlier function of the module, with llvmlite values."""
        kind = ir.FunctionType(result, [POINTER if isinstance(a.type, ir.PointerType) else a.type for a in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return Value(self, self.builder.call(function, arguments))

    def call_address(self, address: Value, *arguments: Value) -> None:
        kind = ir.FunctionType(VOID, [I64] * len(arguments)).as_pointer()
        self.builder.call(self.builder.inttoptr(address.ir, kind), [argument.ir for argument in arguments])

    def stack(self, element: Type, count: int) -> Pointer:
        entry = IRBuilder(self._entry)
        memory = entry.alloca(element, count if count > 1 else None)
        memory.align, memory.type = CACHE_LINE, POINTER
        return Pointer(self, memory, element)

    def variable(self, initial: Operand) -> Variable:
        return Variable(self, initial)

    def when(self, condition: Value) -> Any:
        return self.builder.if_then(condition.ir)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        index = self.variable(start)
        with self.repeat_while(lambda: index.value < stop):
            yield index.value
            index.value += step

    def cases(self, chosen: Value, options: Sequence[int]) -> Iterator[int]:
        """Generate the body of a `for` once for each option, and run the one that is chosen."""
        after = self.function.append_basic_block()
        switch = self.builder.switch(chosen.ir, after)
        for option in options:
            body = self.function.append_basic_block()
            switch.add_case(I64(option), body)
            self.builder.position_at_end(body)
            yield option
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def vectors(self, count: Value | int) -> Iterator[tuple[Value, Value | None]]:
        """Cover `count` elements: yields (index, mask) for a loop over whole vectors, then for the rest."""
        count = self.value(count)
        whole = count - count % self.lanes
        with self.loop(0, whole, self.lanes) as index:
            yield index, None
        with self.when(whole < count):
            yield whole, self.lane_numbers(whole) < count.trunc(I32)


def _suffix(kind: Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_suffix(kind.element)}"
    return "f32" if kind == F32 else str(kind)
