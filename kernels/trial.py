"""What the conformance checks work with: a back end beside the reference, and seeded inputs for both."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, product

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.contract import Backend, KVStore, Matrix, StateStore
from kvferry.kernels.operands import FP8, Batch, KVShape, Norm, StateShape
from kvferry.kernels.oracle import Oracle
from kvferry.kernels.packing import Packing, Use
from kvferry.kernels.portable import recoded
from kvferry.kernels.registry import Needs

# By the least precise type on the way, for results of about unit size.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.uint8: 6e-2, FP8: 0.125}
BLOCKS = 40
STATE_SLOTS = 16


class WrongNumbers(AssertionError):
    """A back end ran, but disagrees with the reference."""


@dataclass(frozen=True)
class Case:
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 64
    block_size: int = 16
    dtype: torch.dtype = torch.float32
    kv_dtype: torch.dtype | None = None  # by default `dtype`
    masks: tuple[tuple[bool, bool], ...] = Needs.masks
    features: tuple[str, ...] = ()  # the checks of whole forward passes use these too
    state: tuple[int, int, int, int, int] = Needs.state
    packings: tuple[tuple[Use, Packing], ...] = ()

    @classmethod
    def of(cls, needs: Needs) -> "Case":
        dtypes = getattr(torch, needs.dtype), getattr(torch, needs.kv_dtype)
        shape = needs.heads, needs.kv_heads, needs.head_dim, needs.block_size
        return cls(*shape, *dtypes, needs.masks, needs.features, needs.state, needs.packings)


class Trial:
    """A back end beside a float32 reference, with seeded inputs that both can hold exactly."""

    def __init__(self, backend: Backend, case: Case) -> None:
        self.backend, self.case = backend, case
        self.reference = Oracle()
        self.shape = KVShape(2, case.block_size, case.kv_heads, case.head_dim, case.kv_dtype or case.dtype)
        self.generator = torch.Generator().manual_seed(0)
        self.activations = backend.activation_dtype(case.dtype)

    def random(self, *size: int, scale: float = 1.0) -> Tensor:
        values = (torch.randn(size, generator=self.generator) * scale).to(self.case.dtype)
        return (values.to(self.shape.dtype) if self.shape.dtype.itemsize > 1 else values).float()

    @property
    def pass_precision(self) -> torch.dtype | None:
        """Of a whole forward pass. Where it rounds to FP8, the least difference before that becomes a whole step."""
        rounds_inputs = self.case.dtype != torch.float32 and any(each.fp8_inputs for _, each in self.case.packings)
        return FP8 if self.shape.dtype == FP8 or rounds_inputs else None

    def give(self, activations: Tensor) -> Tensor:
        return activations.to(self.backend.device, self.activations, copy=True)

    def give_norm(self, norm: Norm) -> Norm:
        device = self.backend.device
        return replace(norm, weight=norm.weight.to(device), bias=None if norm.bias is None else norm.bias.to(device))

    def expect(self, actual: Tensor, expected: Tensor, precision: torch.dtype | None = None) -> None:
        tolerance = max(TOLERANCE[self.activations], TOLERANCE[precision or self.activations])
        expect_close(recoded(actual.cpu(), torch.float32), recoded(expected, torch.float32), tolerance)

    def stores(self) -> tuple[KVStore, KVStore]:
        """Ours and the reference's, with the same random contents."""
        stores = self.backend.new_store(self.shape, BLOCKS), self.reference.new_store(self.shape, BLOCKS)
        slots = torch.arange(BLOCKS * self.shape.block_size)
        for layer, (keys, values) in enumerate(self._contents):
            stores[0].write(layer, self.give(keys), self.give(values), slots)
            stores[1].write(layer, keys, values, slots)
        return stores

    @cached_property
    def _contents(self) -> Tensor:
        shape = self.shape
        return self.random(shape.layers, 2, BLOCKS * shape.block_size, shape.kv_heads, shape.head_dim)

    @cached_property
    def states(self) -> tuple[StateStore, StateStore]:
        """Ours and the reference's. `fill_states` gives them contents."""
        shape = StateShape(2, *self.case.state)
        return self.backend.new_state_store(shape, STATE_SLOTS), self.reference.new_state_store(shape, STATE_SLOTS)

    def fill_states(self) -> Tensor:
        contents = self.random(STATE_SLOTS, *self.states[0].shape.portable, scale=0.5)
        for store in self.states:
            store.import_slots(range(STATE_SLOTS), contents)
        return contents

    def matrices(self, outputs: int, inputs: int, gated: bool = False, bias: bool = False) -> tuple[Matrix, Matrix]:
        ours = self.backend.new_matrix(outputs, inputs, self.case.dtype, gated)
        theirs = self.reference.new_matrix(outputs, inputs, torch.float32, gated)
        for part in range(1 + gated):
            weights, offsets = self.random(outputs, inputs, scale=inputs**-0.5), self.random(outputs)
            for matrix, (first, end) in product((ours, theirs), ((0, 5), (5, outputs))):
                matrix.fill(first, weights[first:end], part)
                if bias:
                    matrix.fill_bias(first, offsets[first:end], part)
        return ours, theirs

    def batch(self, spans: list[tuple[int, int]], window: int | None = None) -> Batch:
        """Sequences of (cached, new) tokens in shuffled blocks of layer group 1, with holes behind the window."""
        size = self.shape.block_size
        free = torch.randperm(BLOCKS, generator=self.generator).tolist()
        tables = np.full((2, len(spans), BLOCKS), -1, np.int32)
        for sequence, (cached, new) in enumerate(spans):
            for index in range(max(0, cached - window + 1) // size if window else 0, -(-(cached + new) // size)):
                tables[1, sequence, index] = free.pop()
        positions = np.concatenate([np.arange(cached, cached + new, dtype=np.int32) for cached, new in spans])
        starts = np.array([0, *accumulate(new for _, new in spans)], np.int32)
        batch = Batch(positions * 7 % 50, positions, starts, tables)
        if "lora" in self.case.features:
            batch = replace(batch, adapter_slots=np.array([(cached + new) % 5 - 1 for cached, new in spans], np.int32))
        if "delta_net" not in self.case.features:
            return batch
        sources = np.array([number if cached else -1 for number, (cached, _) in enumerate(spans)], np.int32)
        targets = np.full((2, batch.rows), -1, np.int32)
        targets[0, starts[1:] - 1] = STATE_SLOTS // 2 + np.arange(len(spans))
        return replace(batch, state_sources=sources, state_targets=targets)


def expect_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Not torch.testing, whose first call costs the self-test a second of imports."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise WrongNumbers(f"{actual.dtype}{list(actual.shape)} in place of {expected.dtype}{list(expected.shape)}")
    if torch.equal(actual, expected):
        return
    errors = (actual.float() - expected.float()).abs()
    if wrong := int((~(errors <= tolerance * (1 + expected.float().abs()))).sum()):  # NaN counts as wrong
        raise WrongNumbers(f"{wrong:,} of {errors.numel():,} are off, by up to {float(errors.max()):.3g}")


def expect_same_blocks(store: KVStore, reference: KVStore) -> None:
    everything = range(BLOCKS)
    ours, theirs = store.export_blocks(everything), reference.export_blocks(everything)
    if ours.dtype == theirs.dtype == FP8:  # the bytes of a scale are no numbers
        ours, theirs = ours.view(torch.uint8), theirs.view(torch.uint8)
    expect_close(ours, theirs, 0)
