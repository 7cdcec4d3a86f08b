"""The conformance checks of packed weights, for the packings that a case names, or else for one of each kind."""

from itertools import product

import torch
from torch import Tensor

from kvferry.kernels.contract import Matrix, MatrixStack, PackedShape, SplitMatrix
from kvferry.kernels.operands import Activation, Clamp, Routing
from kvferry.kernels.packed import SCALE_DTYPES, PackedRows, dequantize, in_input_order
from kvferry.kernels.packing import GROUP_MULTIPLE, SAMPLES, Packing, Use
from kvferry.kernels.trial import Trial

EXPERTS = 5


def packings(trial: Trial, use: Use) -> list[Packing]:
    """Those that the back end keeps packed. The loader widens the others."""
    named = trial.case.packings or [(use, each) for each in SAMPLES.values() if use != "embed" or not each.ordered]
    return [each for own, each in named if own == use and trial.backend.keeps_packed(each, trial.case.dtype, use)]


def packed_shape(trial: Trial, packing: Packing, outputs: int, inputs: int, gated: bool = False) -> PackedShape:
    group = packing.group or GROUP_MULTIPLE
    columns = (inputs // group + 1) * group if packing.ordered else inputs
    return PackedShape(outputs, inputs, trial.case.dtype, gated, packing, columns)


def random_rows(trial: Trial, packing: Packing, rows: int, columns: int) -> PackedRows:
    """With every code, and with scales that give a row a length near 1."""
    size = (rows, packing.groups(columns))

    def integers(end: int, *size: int) -> Tensor:
        return torch.randint(end, size, generator=trial.generator, dtype=torch.uint8)

    codes = integers(1 << packing.bits, rows, columns)
    if packing.element == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    spread = {"e4m3": 100, "uint8": 74, "uint4": 4.6, "e2m1": 3}[packing.element] * (1.4 if packing.zeros else 1)
    scales, row_scales = (0.5 + torch.rand(size, generator=trial.generator)) / spread / columns**0.5, None
    if packing.row_scales:
        row_scales = scales.mean() / 64 * (1 + 3 * torch.rand(rows, generator=trial.generator))
        scales = scales / row_scales[:, None]
    if packing.scale == "e8m0":
        scales = scales.log2().round() + 127
    elif packing.scale == "e4m3":
        scales = scales.to(torch.float8_e4m3fn).view(torch.uint8)
    elif packing.is_integer:
        scales[1::3] *= -1
    zeros = integers(1 << packing.bits, *size) if packing.zeros else None
    return PackedRows(codes, scales.to(SCALE_DTYPES[packing.scale]), zeros, row_scales)


def fill_randomly(trial: Trial, ours: Matrix, shape: PackedShape, bias: bool = False) -> Matrix:
    """Returns the reference's matrix with the same weights."""
    theirs = trial.reference.new_matrix(shape.outputs, shape.inputs, torch.float32, shape.gated)
    packing, order, padding = shape.packing, None, torch.zeros(0, dtype=torch.int64)
    if packing.ordered:
        shuffled = torch.randperm(shape.columns, generator=trial.generator)
        order, padding = (shuffled % shape.inputs).int(), torch.where(shuffled >= shape.inputs)[0]
        ours.fill_order(order)
    for part, (first, end) in product(range(1 + shape.gated), ((0, 5), (5, shape.outputs))):
        rows = random_rows(trial, packing, end - first, shape.columns)
        groups = padding // (packing.group or shape.columns)
        rows.codes[:, padding] = packing.midpoint if rows.zeros is None else rows.zeros[:, groups]
        ours.fill_packed(first, rows, part)
        theirs.fill(first, in_input_order(dequantize(rows, packing), order, shape.inputs), part)
        offsets = trial.random(end - first, scale=0.3)
        for matrix in (ours, theirs) if bias else ():
            matrix.fill_bias(first, offsets, part)
    return theirs


def packed_matrices(
    trial: Trial, packing: Packing, outputs: int, inputs: int, gated: bool = False, bias: bool = False
) -> tuple[Matrix, Matrix]:
    """Ours, packed, and the reference's."""
    shape = packed_shape(trial, packing, outputs, inputs, gated)
    ours = trial.backend.new_packed_matrix(shape)
    return ours, fill_randomly(trial, ours, shape, bias)


def packed_stacks(
    trial: Trial, packing: Packing, count: int, outputs: int, inputs: int, gated: bool, bias: bool = False
) -> tuple[MatrixStack, MatrixStack]:
    shape = packed_shape(trial, packing, outputs, inputs, gated)
    ours = trial.backend.new_packed_stack(count, shape)
    return ours, MatrixStack([fill_randomly(trial, matrix, shape, bias) for matrix in ours.matrices])


def _inputs(trial: Trial, rows: int, width: int, on_grid: bool) -> tuple[Tensor, torch.dtype | None]:
    """And the precision to expect. Only in a 16-bit model may a product round its inputs."""
    if trial.case.dtype == torch.float32:
        return trial.random(rows, width), None
    if on_grid:  # a row has one magnitude, which any rounding with a scale keeps
        signs = torch.randint(-1, 2, (rows, width), generator=trial.generator)
        return signs * (1 + torch.arange(rows)[:, None] % 4) / 4, torch.float16
    return trial.random(rows, width, scale=0.25), torch.uint8


def check_packed_linear(trial: Trial) -> None:
    backend, reference = trial.backend, trial.reference
    for packing in packings(trial, "linear"):
        for outputs, inputs, gated in ((64, 256, False), (77, 152, True)):
            ours, theirs = packed_matrices(trial, packing, outputs, inputs, gated, bias=gated)
            activation: Activation | None = "silu" if gated else None
            for rows in (1, 2, 3, 7, 100):
                x, precision = _inputs(trial, rows, inputs, on_grid=rows != 7)
                residual = trial.random(rows, outputs) if rows % 2 == 0 else None
                add_to = None if residual is None else trial.give(residual)
                result = backend.linear(trial.give(x), ours, activation=activation, add_to=add_to)
                trial.expect(result, reference.linear(x, theirs, activation=activation, add_to=residual), precision)
            if not gated:
                x, precision = _inputs(trial, 2, inputs, on_grid=True)
                capped = backend.linear(trial.give(x), ours, soft_cap=1.5)
                trial.expect(capped, reference.linear(x, theirs, soft_cap=1.5), precision)
    for packing in packings(trial, "linear")[:1]:
        _check_split(trial, packing)


def _check_split(trial: Trial, packing: Packing) -> None:
    batch = trial.batch([(0, 6), (9, 3)])
    pairs = (packed_matrices(trial, packing, 64, 256), trial.matrices(13, 256), trial.matrices(64, 256))
    x, precision = _inputs(trial, batch.rows, 256, on_grid=True)
    products = [trial.reference.linear(x, theirs) for _, theirs in pairs]
    below = SplitMatrix([ours for ours, _ in pairs], (1, 1, 1), gated=False)
    trial.expect(trial.backend.project(trial.give(x), below, batch), torch.cat(products, 1), precision)
    gated = SplitMatrix([pairs[0][0], pairs[2][0]], (1, 1), gated=True)
    result = trial.backend.project(trial.give(x), gated, batch, activation="silu")
    trial.expect(result, products[0] * products[0].sigmoid() * products[2], precision)


def check_packed_experts(trial: Trial) -> None:
    shapes = ((Routing(2, "silu"), 128, 128, False), (Routing(3, Clamp(1.0, 1.702)), 152, 40, True))
    for packing, (routing, hidden, width, bias) in product(packings(trial, "experts"), shapes):
        ups = packed_stacks(trial, packing, EXPERTS, width, hidden, True, bias)
        downs = packed_stacks(trial, packing, EXPERTS, hidden, width, False, bias)
        for rows in (1, 7, 40):
            x, scores = trial.random(rows, hidden, scale=0.5), trial.random(rows, EXPERTS)
            result = trial.backend.experts(trial.give(x), trial.give(scores), ups[0], downs[0], routing)
            expected = trial.reference.experts(x, scores, ups[1], downs[1], routing)
            trial.expect(result, expected, None if trial.case.dtype == torch.float32 else torch.uint8)


def check_packed_embed(trial: Trial) -> None:
    for packing in packings(trial, "embed"):
        ours, theirs = packed_matrices(trial, packing, 37, 152)
        batch = trial.batch([(0, 30), (9, 3)])
        result = trial.backend.embed(ours, batch, offset=-4, scale=8.0)
        trial.expect(result, trial.reference.embed(theirs, batch, offset=-4, scale=8.0), trial.case.dtype)


CHECKS = (check_packed_linear, check_packed_experts, check_packed_embed)
