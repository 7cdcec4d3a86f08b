"""A software model of AMX, after the pseudocode in Intel's manual. With it, any processor runs the generated code."""

import contextlib
import ctypes
import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from llvmlite import binding

from kvferry.kernels.cpu import jit
from kvferry.kernels.cpu.emit import I32, VOID, Code, Value
from kvferry.kernels.cpu.target import host
from support.processors import SAPPHIRE_RAPIDS

# Under a name of its own, so that its machine code is never taken for the real processor's.
MODELLED = replace(SAPPHIRE_RAPIDS, cpu="modelled")
executed, faults = Counter(), []


class Processor(threading.local):
    """A failed assertion is a fault that the hardware would raise."""

    tiles = None

    def ldtilecfg(self, address):
        config = np.frombuffer(ctypes.string_at(address, 64), np.uint8)
        widths, heights = config[16:32].view("<u2"), config[48:56]
        assert config[0] == 1 and not (config[1:16].any() or config[32:48].any() or config[56:].any())
        assert widths.max() <= 64 and heights.max() <= 16 and ((widths == 0) == (heights == 0)).all()
        self.tiles = [np.zeros(shape, np.uint8) for shape in zip(heights, widths, strict=True)]

    def tilerelease(self):
        self.tiles = None

    def tilezero(self, number):
        self._tile(number)[:] = 0

    def tileloadd64(self, number, address, stride):
        self._tile(number)[:] = self._memory(number, address, stride)

    def tilestored64(self, number, address, stride):
        self._memory(number, address, stride)[:] = self._tile(number)

    def tdpbsud(self, *numbers):
        sums, inputs, weights = self._operands(numbers, 1)
        sums.view(np.int32)[:] += np.einsum("mki,kni->mn", inputs.view(np.int8), weights, dtype=np.int32)

    def tdpbf16ps(self, *numbers):
        """Even and odd products are summed apart, in order. A product of two bfloat16 is exact in float32."""
        sums, *operands = self._operands(numbers, 2)
        inputs, weights = (_flushed((each.astype(np.uint32) << 16).view(np.float32)) for each in operands)
        with np.errstate(all="ignore"):
            even_and_odd = np.cumsum(inputs[:, :, None] * weights, axis=1)[:, -1]
            sums.view(np.float32)[:] = _flushed(sums.view(np.float32) + even_and_odd.sum(-1))

    def _tile(self, number):
        assert self.tiles and self.tiles[number].size and self.tiles[number].shape[1] % 4 == 0
        return self.tiles[number]

    def _memory(self, number, address, stride):
        rows, width = self._tile(number).shape
        memory = (ctypes.c_uint8 * ((rows - 1) * stride + width)).from_address(address)
        return np.ndarray((rows, width), np.uint8, memory, strides=(stride, 1))

    def _operands(self, numbers, size):
        sums, inputs, weights = map(self._tile, numbers)
        assert len(set(numbers)) == 3
        assert sums.shape == (len(inputs), weights.shape[1]) and inputs.shape[1] == 4 * len(weights)
        return sums, *(each.view(f"u{size}").reshape(len(each), -1, 4 // size) for each in (inputs, weights))


def _flushed(values):
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, np.float32(0), values)


def _callback(processor, name, *kinds):
    def run(*arguments):
        executed[name] += 1
        try:
            getattr(processor, name)(*arguments)
        except Exception as error:  # it can't pass through the generated code
            faults.append((name, arguments, error))

    function = ctypes.CFUNCTYPE(None, *kinds)(run)
    binding.add_symbol(f"modelled_{name}", ctypes.cast(function, ctypes.c_void_p).value)
    return function


_processor, _tile, _word = Processor(), ctypes.c_int8, ctypes.c_int64
_INSTRUCTIONS = {
    name: _callback(_processor, name, *kinds)
    for name, *kinds in (
        ("ldtilecfg", _word),
        ("tilerelease",),
        ("tilezero", _tile),
        ("tileloadd64", _tile, _word, _word),
        ("tilestored64", _tile, _word, _word),
        ("tdpbsud", _tile, _tile, _tile),
        ("tdpbf16ps", _tile, _tile, _tile),
    )
}


def _define_vpdpbusd(caller):
    """VNNI's dot product of bytes, which the processor may lack too. Inlined, it would take long to compile."""
    code = Code(caller.module, caller.target, "vpdpbusd", 1)
    code.function.attributes.add("noinline")
    operands = code.arguments[0].as_pointer(I32)
    sums, unsigned, signed = ((operands + index * code.lanes).load() for index in range(3))
    for shift in range(0, 32, 8):
        sums += ((unsigned >> shift) & 255) * (signed << 24 - shift).shift_signed(24)
    operands.store(sums)
    code.finish()


@contextlib.contextmanager
def modelled(cache_folder):
    """Code for `MODELLED` is compiled for this processor. LLVM splits its vectors, and the rest is replaced here."""
    real_call, real_machine = Code.call, jit.target_machine

    def call(code, name, result, *arguments):
        if (instruction := name.removeprefix("llvm.x86.")) in _INSTRUCTIONS:
            return real_call(code, f"modelled_{instruction}", VOID, *arguments)
        if instruction != "avx512.vpdpbusd.512":
            return real_call(code, name, result, *arguments)
        if "vpdpbusd" not in code.module.globals:
            _define_vpdpbusd(code)
        operands = code.stack(I32, 3 * code.lanes)
        for index, each in enumerate(arguments):
            (operands + index * code.lanes).store(Value(code, each))
        real_call(code, "vpdpbusd", VOID, operands.address.ir)
        return operands.load()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVFERRY_CACHE_DIR", str(cache_folder))
        patch.setattr(Code, "call", call)
        patch.setattr(Code, "pin", lambda _, vector: vector)
        patch.setattr(jit, "target_machine", lambda _: real_machine(host()))
        yield
    assert not faults
