"""The CUDA back end on CPU tensors, with stand-ins for what only a GPU has: graphs, late streams, a memory count."""

import contextlib
import functools
import random
from collections import deque
from dataclasses import replace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from kvferry.kernels.conformance import ALL_CHECKS, FEATURE_CHECKS
from kvferry.kernels.contract import MemoryUse
from kvferry.kernels.cuda import checks
from kvferry.kernels.cuda.backend import CudaBackend, PagedAttention
from kvferry.kernels.cuda.streams import Streams
from kvferry.kernels.devices import Placement
from kvferry.kernels.operands import FP8
from kvferry.kernels.registry import BUILT_IN

CPU = torch.device("cpu")
TRITON = next(each for each in BUILT_IN if each.name == "triton")
RELEASED = ("fused", "graphs")  # the speed-ups that a card has run
INVARIANT = tuple(option.name for option in TRITON.options)
FASTEST = tuple(name for name in INVARIANT if name != "batch_invariant")
OWN_CHECKS = {name.removeprefix("check_"): each for name, each in vars(checks).items() if name.startswith("check_")}
CHECKS = ALL_CHECKS | FEATURE_CHECKS | OWN_CHECKS


def attend_over_pages(queries, keys, values, starts, lengths, pages, scale, window, soft_cap, sinks=None):
    """Causal attention from tensors alone. Like the libraries' kernels, it loads masked keys too."""
    rows = torch.arange(len(queries), device=queries.device)
    sequence = (rows[:, None] >= starts[1:]).sum(-1)
    positions = lengths[sequence] - starts[1:][sequence] + rows
    own_keys, own_values = (each[pages].flatten(1, 2).float() for each in (keys, values))
    grouped = queries.float().unflatten(1, (keys.shape[2], -1))
    scores = torch.einsum("rhgd,sthd->rshgt", grouped, own_keys) * scale
    scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
    ages = positions[:, None] - torch.arange(own_keys.shape[1], device=queries.device)
    hidden = (ages < 0) | (ages >= window) if window else ages < 0
    scores = scores.masked_fill(hidden[:, None, None, None], -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks.view(keys.shape[2], -1, 1)).sigmoid()
    return torch.einsum("rshgt,sthd->rshgd", weights, own_values)[rows, sequence].flatten(1, 2).to(queries.dtype)


class DenseAttention(PagedAttention):
    def attend(self, queries, cache, layer, step):
        keys, values = cache[:2]
        if cache.key_scales is not None:
            keys, values = keys.view(FP8).float() * cache.key_scales, values.view(FP8).float() * cache.value_scales
        tables = step.starts, step.lengths, step.pages[layer.group]
        return attend_over_pages(queries, keys, values, *tables, layer.scale, layer.window, layer.soft_cap, layer.sinks)


class Tape(TorchDispatchMode):
    """As in a CUDA graph, a replay repeats the kernels on the same memory, and none of the Python around them."""

    running = None

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a value was read back during a capture")
        return self.add(function, args, kwargs or {})

    def add(self, function, args, kwargs):
        result = function(*args, **kwargs)
        self.calls.append((function, args, kwargs, result))
        return result

    def replay(self):
        for function, args, kwargs, result in self.calls:
            again = function(*args, **kwargs)
            if (
                getattr(function, "namespace", "") == "c10d"
            ):  # gloo works in the background; NCCL would, in stream order
                torch.distributed.Work.unbox(again[-1]).wait()
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def as_one_kernel(function):
    """A tape records the call whole, so the function may read its tensors as a real kernel does."""

    @functools.wraps(function)
    def launch(*args, **kwargs):
        if Tape.running is None:
            return function(*args, **kwargs)
        with _disable_current_modes():
            return Tape.running.add(function, args, kwargs)

    return launch


class TapedStreams(Streams):
    def __init__(self):
        super().__init__(CPU)
        self.replays = 0

    def upload(self, data):
        assert Tape.running is None, "a graph would keep the address of the host's data, not the data"
        return super().upload(data)

    def recorder(self):
        def record(work):
            try:
                with Tape() as tape:
                    Tape.running = tape
                    result = work()
            finally:
                Tape.running = None

            def replay():
                self.replays += 1
                tape.replay()

            return replay, result

        return record


class CountedStreams(TapedStreams):
    """Reports whatever memory use a test sets."""

    use = MemoryUse(peak=0, spare=1 << 40)

    def memory_use(self):
        return self.use


class Lane:
    """A stream. Its work is functions, and events to wait for."""

    def __init__(self, streams):
        self.streams, self.work = streams, deque()

    def wait_event(self, event):
        self.work.append(event)

    def wait_stream(self, other):
        self.wait_event(self.streams.mark(other))


class Mark:
    def __init__(self, streams):
        self.streams, self.done = streams, False

    def synchronize(self):
        self.streams.run_until(self)


class LateStreams(Streams, TorchDispatchMode):
    """Does no copy to or from the device until the host waits, and then in any order that the events allow."""

    def __init__(self, seed):
        Streams.__init__(self, CPU)
        TorchDispatchMode.__init__(self)
        self._random, self._lanes, self._on_device = random.Random(seed), (Lane(self), Lane(self)), set()
        self._current, self.side = self._lanes
        self.crossings = []  # the bytes of each transfer

    @property
    def main(self):
        return self._lanes[0]

    @contextlib.contextmanager
    def on_side(self):
        self._current = self.side
        yield
        self._current = self.main

    def mark(self, stream):
        event = Mark(self)
        stream.work.append(lambda: setattr(event, "done", True))
        return event

    def for_both(self, size, dtype):
        memory = torch.zeros(size, dtype=dtype)
        self._on_device.add(memory.untyped_storage().data_ptr())
        return memory

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if not (function._schema.is_mutable and self._on_device & {t.untyped_storage().data_ptr() for t in tensors}):
            return function(*args, **kwargs)
        if function is torch.ops.aten.copy_.default:
            assert self._current is self.side and args[2:] == (True,), "a transfer would hold up the steps"
            assert args[0].is_contiguous() and args[1].is_contiguous()
            self.crossings.append(args[0].nbytes)
        self._current.work.append(lambda: function(*args, **kwargs))
        return kwargs.get("out", args[0])

    def run_until(self, event):
        favourite = self._random.choice([self._lanes, self._lanes[:1], self._lanes[1:]])
        with _disable_current_modes():
            while not event.done:
                ready = [lane for lane in self._lanes if lane.work and getattr(lane.work[0], "done", True)]
                work = self._random.choice([lane for lane in ready if lane in favourite] or ready).work.popleft()
                if callable(work):
                    work()


def simulated(attention=DenseAttention, options=("graphs",), streams=TapedStreams, strict=True):
    return CudaBackend(Placement(options=options, strict=strict), attention, streams())


def open_simulated(placement):
    return CudaBackend(placement, DenseAttention, TapedStreams())


def open_counted(placement):
    return CudaBackend(placement, DenseAttention, CountedStreams())


def _numbers(handle):
    """The interpreter holds bfloat16 and FP8 as integers."""
    dtype = FP8 if handle.dtype.is_fp8() else torch.bfloat16 if handle.dtype.is_bf16() else None
    return torch.tensor(handle.data).view(dtype).double().numpy() if dtype else handle.data.astype(np.float64)


def _bfloat16(numbers):
    from triton.language import bfloat16
    from triton.runtime.interpreter import TensorHandle

    return TensorHandle(torch.tensor(numbers).bfloat16().view(torch.uint16).numpy(), bfloat16)


def _with_bfloat16(binary_op):
    """The interpreter would add and multiply those integers."""

    def mended(builder, left, right, operation):
        if not left.dtype.is_bf16():
            return binary_op(builder, left, right, operation)
        return _bfloat16(operation(_numbers(left), _numbers(right)))

    return mended


def _dot(_, a, b, total, *precision):
    """Like a tensor core's, and unlike BLAS's in float32, a row's bits don't depend on its place in the tile."""
    products = _numbers(a) @ _numbers(b)
    return type(total)(products.astype(total.data.dtype) + total.data, total.dtype.scalar)


def _call_inside_a_kernel(function, *args, **kwargs):
    """The interpreter would patch Triton's language anew at each call, which is most of its time."""
    from triton.runtime import interpreter

    if not hasattr(function, "has_patched"):
        function.has_patched = interpreter._patch_lang(function.fn)
    return function.rewrite()(*args, **kwargs)


def open_interpreted(placement):
    """Our Triton kernels. TRITON_INTERPRET must be set."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, interpreter_builder

    from kvferry.kernels.cuda.attention.triton import TritonAttention

    if not hasattr(InterpretedFunction.run, "__wrapped__"):
        InterpretedFunction.run = as_one_kernel(InterpretedFunction.run)
        InterpretedFunction.__call__ = _call_inside_a_kernel
        InterpreterBuilder.create_dot = _dot
        InterpreterBuilder.get_bf16 = lambda _, number: _bfloat16([number])
        # It would repeat all integer arithmetic in 64 bits, for assertions that only its debug mode makes.
        interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
        InterpreterBuilder.binary_op = _with_bfloat16(InterpreterBuilder.binary_op)
    return CudaBackend(placement, TritonAttention, TapedStreams())
