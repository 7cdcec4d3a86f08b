"""What routed experts need around their products: choosing them, grouping rows by them, and adding their results.

A pair is a row and one of its chosen experts. The products take the pairs in order of expert, so that an expert's
weights are read once for all its rows, and not at all if it has none. A pair's place in that order depends on the other
rows, but its result doesn't.
"""

from functools import reduce
from typing import Any, Generic, NamedTuple

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import F32, I32, I64, Pointer, Value
from kvferry.kernels.cpu.products.product import Block, block_edges
from kvferry.kernels.cpu.program import OperationCode, T, item_rows
from kvferry.kernels.cpu.target import Target

TAKEN = -(1 << 31)  # below the rank of every score


class RouteArguments(NamedTuple, Generic[T]):
    scores: T
    chosen: T  # int32 [row, top_k], the highest score first
    weights: T  # [row, top_k]
    renormalize: T
    scales: T


class GroupArguments(NamedTuple, Generic[T]):
    chosen: T
    places: T  # int32 [row, top_k]
    blocks: T  # int32 [block, the fields of `Block`]
    block_rows: T
    counts: T  # int64: of pairs, and of blocks


class PairArguments(NamedTuple, Generic[T]):
    by_row: T
    by_place: T
    width: T
    places: T
    top_k: T


class SumArguments(NamedTuple, Generic[T]):
    weights: T
    accumulate: T


def route(module: Any, target: Target, experts: int, top_k: int) -> None:
    code = OperationCode(module, target)
    given = code.read(RouteArguments[Value])
    starts = range(0, experts, code.lanes)
    numbers = [code.lane_numbers(start) for start in starts]
    real = [each < experts for each in numbers]
    for row in item_rows(code):
        scores = given.scores.as_pointer(F32) + row * experts
        chosen, weights = given.chosen.as_pointer(I32) + row * top_k, given.weights.as_pointer(F32) + row * top_k
        vectors = [(scores + start).load(mask) for start, mask in zip(starts, real, strict=True)]
        ranks = [code.variable(code.select(mask, _rank(each), TAKEN)) for each, mask in zip(vectors, real, strict=True)]
        with code.loop(0, top_k) as choice:
            best = reduce(code.max, (rank.value for rank in ranks)).fold(code.max)
            equals = (
                code.select(rank.value.equals(best), own, experts) for rank, own in zip(ranks, numbers, strict=True)
            )
            chosen[choice] = winner = reduce(code.min, equals).fold(code.min)
            for rank, own in zip(ranks, numbers, strict=True):
                rank.value = code.select(own.equals(winner), TAKEN, rank.value)

        peak, total = scores[chosen[0]], code.variable(0.0)
        with code.loop(0, top_k) as choice:
            weights[choice] = numerics.softmax_weight(scores[chosen[choice]] - peak)
            total.value += weights[choice]
        with code.when(given.renormalize.equals(0)):
            shares = (numerics.softmax_weight(each - peak) for each in vectors)
            terms = (code.select(mask, share, 0.0) for share, mask in zip(shares, real, strict=True))
            total.value = reduce(Value.__add__, terms).fold(Value.__add__)
        with code.loop(0, top_k) as choice:
            weights[choice] /= total.value
            with code.when(given.scales.differs(0)):
                weights[choice] *= given.scales.as_pointer(F32)[chosen[choice]]
    code.finish()


def _rank(scores: Value) -> Value:
    """Integers in the order of the scores. Unlike floats, they have a largest even if a score is NaN."""
    bits = (scores + 0.0).bitcast(I32)  # the sum makes -0 equal to 0
    return bits ^ (bits.shift_signed(31) & 0x7FFFFFFF)


def group(module: Any, target: Target, experts: int, top_k: int) -> None:
    """One item: a counting sort of the pairs, and each expert's pairs cut into blocks."""
    code = OperationCode(module, target)
    given = code.read(GroupArguments[Value])
    chosen, places, pairs = given.chosen.as_pointer(I32), given.places.as_pointer(I32), code.step.rows * top_k
    sizes, next_place = code.stack(I64, experts), code.stack(I64, experts)
    with code.loop(0, experts) as expert:
        sizes[expert] = 0
    with code.loop(0, pairs) as pair:
        sizes[chosen[pair]] += 1

    start, written = code.variable(0), code.variable(0)
    with code.loop(0, experts) as expert:
        with code.loop(0, (sizes[expert] + given.block_rows - 1) // given.block_rows) as number:
            first, end = block_edges(sizes[expert], given.block_rows, number)
            record = given.blocks.as_pointer(I32) + written.value * len(Block._fields)
            for index, field in enumerate(Block(expert, start.value + first, start.value + end)):
                record[index] = field.trunc(I32)
            written.value += 1
        next_place[expert] = start.value
        start.value += sizes[expert]

    with code.loop(0, pairs) as pair:
        places[pair] = next_place[chosen[pair]].trunc(I32)
        next_place[chosen[pair]] += 1
    counts = given.counts.as_pointer(I64)
    counts[0], counts[1] = pairs, written.value
    code.finish()


def scatter(module: Any, target: Target) -> None:
    """Copies each row to the places of its pairs."""
    code = OperationCode(module, target)
    given = code.read(PairArguments[Value])
    for row in item_rows(code):
        x = given.by_row.as_pointer(F32) + row * given.width
        with code.loop(row * given.top_k, (row + 1) * given.top_k) as pair:
            y = _at_place(given, pair)
            for at, mask in code.vectors(given.width):
                (y + at).store((x + at).load(mask), mask)
    code.finish()


def weighted_sum(module: Any, target: Target) -> None:
    """Adds up each row's pairs, in the order of their scores."""
    code = OperationCode(module, target)
    given, more = code.read(PairArguments[Value]), code.read(SumArguments[Value])
    for row in item_rows(code):
        y = given.by_row.as_pointer(F32) + row * given.width
        for at, mask in code.vectors(given.width):
            total = code.variable(code.spread(0.0))
            with code.loop(row * given.top_k, (row + 1) * given.top_k) as pair:
                weight = more.weights.as_pointer(F32)[pair]
                total.value = code.fma((_at_place(given, pair) + at).load(mask), weight, total.value)
            with code.when(more.accumulate.differs(0)):
                total.value += (y + at).load(mask)
            (y + at).store(total.value, mask)
    code.finish()


def _at_place(given: PairArguments[Value], pair: Value) -> Pointer:
    return given.by_place.as_pointer(F32) + given.places.as_pointer(I32)[pair] * given.width
