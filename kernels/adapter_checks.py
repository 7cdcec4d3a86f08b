"""The conformance check of LoRA."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvferry.kernels.adapters import NO_ADAPTER, AdapterShape, LowRank
from kvferry.kernels.contract import Matrix
from kvferry.kernels.operands import Activation, Batch
from kvferry.kernels.reference.backend import DenseMatrix
from kvferry.kernels.trial import Trial

# For each slot, the rank of each segment in turn. 0 leaves a segment as it is.
RANKS = ((16, 16, 16), (3, 0, 24), (0, 0, 0), (1, 8, 5))


def adapt(trial: Trial, ours: Matrix, theirs: Matrix, segments: tuple[int, ...]) -> list[Matrix]:
    """Give `ours` adapters. Returns `theirs` with each slot's update merged into it, and last as it is."""
    assert isinstance(theirs, DenseMatrix)
    shape = AdapterShape(len(RANKS), max(map(max, RANKS)), segments, ours.inputs)
    ours.adapters = trial.backend.new_adapters(ours, shape)

    def update(rank: int, outputs: int) -> LowRank | None:
        a, b = trial.random(rank, ours.inputs, scale=ours.inputs**-0.5), trial.random(outputs, rank, scale=0.25)
        return LowRank(a, b, 1.5 / rank**0.5) if rank else None

    merged: list[Matrix] = []
    for slot, ranks in enumerate(RANKS):
        ours.adapters.fill(slot, [update(shape.max_rank, outputs) for outputs in segments])  # none of this may stay
        updates = list(map(update, ranks, segments))
        ours.adapters.fill(slot, updates)
        matrix = DenseMatrix(theirs.outputs, theirs.inputs, torch.float32, theirs.gated, theirs.weight.device)
        matrix.weight, matrix.bias = theirs.weight.clone(), theirs.bias
        for rows, each in zip(matrix.weight.split(list(segments)), updates, strict=True):
            if each:
                rows += each.scale * each.b @ each.a
        merged.append(matrix)
    return [*merged, theirs]


def merged_product(
    trial: Trial, x: Tensor, merged: list[Matrix], batch: Batch, activation: Activation | None = None
) -> Tensor:
    """What `adapted_linear` should give, from the matrices that `adapt` returned."""
    assert batch.adapter_slots is not None
    products = torch.stack([trial.reference.linear(x, matrix, activation=activation) for matrix in merged])
    return products[batch.adapter_slots[batch.sequence_of_row].tolist(), range(batch.rows)]


def check_lora(trial: Trial) -> None:
    shapes: tuple[tuple[int, int, tuple[int, ...], Activation | None], ...] = (
        (128, 64, (64, 32, 32), None),
        (77, 131, (77, 77), "silu"),
        (45, 40, (45,), "gelu_tanh"),
    )
    # A sequence is its slot and its rows.
    batches = (
        ((1, 1),),
        ((NO_ADAPTER, 3),),
        ((0, 1), (3, 1), (NO_ADAPTER, 1), (0, 1), (1, 1), (2, 1)),
        ((3, 37), (NO_ADAPTER, 5), (1, 2), (0, 70)),
    )
    # With bfloat16 weights, a product may round its inputs to 16 bits, and the second one's inputs lie on no grid.
    precision = torch.float16 if trial.case.dtype == torch.bfloat16 else None
    for outputs, inputs, segments, activation in shapes:
        ours, theirs = trial.matrices(outputs, inputs, gated=sum(segments) > outputs, bias=True)
        merged = adapt(trial, ours, theirs, segments)
        for number, sequences in enumerate(batches):
            slots = np.array([slot for slot, _ in sequences], np.int32)
            batch = replace(trial.batch([(0, rows) for _, rows in sequences]), adapter_slots=slots)
            x, residual = trial.random(batch.rows, inputs), trial.random(batch.rows, outputs) * (number % 2)
            add_to = trial.give(residual) if number % 2 else None
            result = trial.backend.adapted_linear(trial.give(x), ours, batch, activation=activation, add_to=add_to)
            trial.expect(result, merged_product(trial, x, merged, batch, activation) + residual, precision)
