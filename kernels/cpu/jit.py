"""Turn generated code into machine code, and keep that on disk."""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding, ir

from kvferry.kernels.cpu.target import Target
from kvferry.kernels.host import cache_folder, save_to_cache, source_digest

# Adds its functions to a module. It takes the module, the target, then what it is specialised for.
Generator = Callable[..., None]

_llvm_lock = threading.Lock()


class Library:
    """Loaded machine code."""

    def __init__(self, target: Target, machine_code: bytes) -> None:
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(target))
        self._engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        with _llvm_lock:
            return int(self._engine.get_function_address(name))

    @cached_property
    def entry(self) -> int:
        """The address of an operation's function."""
        return self.address("run")

    def function(self, name: str, arguments: int) -> Callable[..., None]:
        """ctypes lets go of the interpreter lock while it runs."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(self.address(name))


@cache
def load(generator: Generator, target: Target, *variant: Hashable) -> Library:
    name = repr((source_digest(), llvmlite.__version__, generator.__name__, target, variant))
    path = cache_folder() / "kernels" / f"{generator.__name__}-{hashlib.sha256(name.encode()).hexdigest()[:32]}.o"
    with _llvm_lock:
        machine_code = _read(path)
        if machine_code is None:
            machine_code = target_machine(target).emit_object(optimized(generator, target, *variant))
            save_to_cache(path, hashlib.sha256(machine_code).digest() + machine_code)
        return Library(target, machine_code)


def optimized(generator: Generator, target: Target, *variant: Hashable) -> Any:
    source = ir.Module()
    source.triple = target.triple
    generator(source, target, *variant)
    machine = target_machine(target)
    source.data_layout = str(machine.target_data)
    module = binding.parse_assembly(str(source))
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    # The generators lay out vectors and unrolling themselves.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def target_machine(target: Target) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, jit=True
    )


def _read(path: Path) -> bytes | None:
    """The checksum matters: damaged machine code would crash the process."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None
