"""Gumbel-max sampling without a sort.

For top-p it draws from all tokens, and checks whether the winner is in the nucleus. If not, neither is any less
likely token, so it draws again from the likelier ones. The noise is fixed, so this finds the nucleus's own winner.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple

from kvferry.kernels.cpu import numerics
from kvferry.kernels.cpu.emit import F32, I32, I64, Code, Pointer, Value
from kvferry.kernels.cpu.program import OperationCode, T
from kvferry.kernels.cpu.target import Target
from kvferry.kernels.operands import NOISE_MIX

# A `Draw`, as the generated code reads it.
DRAW_RECORD = struct.Struct("ifQff")
LOWEST = float("-inf")


class DrawArguments(NamedTuple, Generic[T]):
    logits: T
    vocabulary: T
    draws: T
    tokens: T


def draw(module: Any, target: Target) -> None:
    code = OperationCode(module, target)
    given = code.read(DrawArguments[Value])
    record = given.draws + code.item * DRAW_RECORD.size
    words, floats = record.as_pointer(I32), record.as_pointer(F32)
    temperature, floor, top_p = floats[1], floats[4], floats[5]
    key = (words[2].trunc(I32), words[3].trunc(I32))
    logits = given.logits.as_pointer(F32) + words[0] * given.vocabulary

    likeliest = _argmax(logits, given.vocabulary, lambda values, _: values)
    token = code.variable(likeliest)
    with code.when(temperature > 0.0):
        peak, sharpness = logits[likeliest], 1.0 / temperature
        rejected, searching = code.variable(LOWEST), code.variable(1)

        def perturbed(values: Value, ids: Value) -> Value:
            scores = code.fma(values - peak, sharpness, _gumbel_noise(key, ids))
            return code.select((values >= floor) & (values > rejected.value), scores, LOWEST)

        with code.repeat_while(lambda: searching.value.differs(0)):
            token.value = _argmax(logits, given.vocabulary, perturbed)
            winner = logits[token.value]
            searching.value = code.value(0)
            with code.when((top_p < 1.0) & (winner < peak) & (winner > rejected.value)):
                whole, likelier = code.variable(code.spread(0.0)), code.variable(code.spread(0.0))
                for values, _ in _each_vector(logits, given.vocabulary):
                    mass = code.select(values >= floor, numerics.softmax_weight((values - peak) * sharpness), 0.0)
                    whole.value += mass
                    likelier.value += code.select(values > winner, mass, 0.0)
                with code.when(likelier.value.fold(Value.__add__) >= whole.value.fold(Value.__add__) * top_p):
                    rejected.value, searching.value = winner, code.value(1)
    given.tokens.as_pointer(I64)[code.item] = token.value
    code.finish()


def _each_vector(logits: Pointer, count: Value) -> Iterator[tuple[Value, Value]]:
    code = logits.code
    for at, mask in code.vectors(count):
        values = (logits + at).load(mask)
        yield values if mask is None else code.select(mask, values, LOWEST), code.lane_numbers(at)


def _argmax(logits: Pointer, count: Value, score: Callable[[Value, Value], Value]) -> Value:
    """The lowest id among the best. Always a valid id, even when every score is NaN."""
    code: Code = logits.code
    best, best_ids = code.variable(code.spread(LOWEST)), code.variable(code.lane_numbers() * 0)
    for values, ids in _each_vector(logits, count):
        scores = score(values, ids)
        best_ids.value = code.select(scores > best.value, ids, best_ids.value)
        best.value = code.max(scores, best.value)
    winners = code.select(best.value.equals(best.value.fold(code.max)), best_ids.value, 2**31 - 1)
    return winners.fold(code.min).sext(I64)


def _gumbel_noise(key: tuple[Value, Value], ids: Value) -> Value:
    code = ids.code
    bits = _mix(_mix(ids ^ key[0]) + key[1])
    uniform = code.min(((bits >> 1).sitofp(F32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u), by its series where 1 - u would round u away.
    series = numerics.polynomial(uniform, [0.0, 1.0, 1 / 2, 1 / 3, 1 / 4])
    return 0.0 - numerics.log(code.select(uniform < 2.0**-5, series, 0.0 - numerics.log(1.0 - uniform)))


def _mix(bits: Value) -> Value:
    for shift, multiplier in NOISE_MIX:
        bits = (bits ^ (bits >> shift)) * multiplier
    return bits
