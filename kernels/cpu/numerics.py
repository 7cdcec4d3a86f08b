"""Vector arithmetic that processors lack: exp, log, activations, and the 16-bit formats."""

import math
from collections.abc import Sequence

import torch

from kvferry.kernels.cpu.emit import F16, F32, I8, I16, I32, Pointer, Type, Value
from kvferry.kernels.operands import Activation, Clamp

ROUNDER = 1.5 * 2**23  # adding this rounds a float to a whole number, which lands in the low bits
LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
# A minimax fit of 2**x between -1/2 and 1/2, within 1e-7.
POWERS_OF_TWO = (1.0, 0.693146978, 0.240222421, 0.0555073375, 0.00967151286, 0.00132647271)
FLOAT16_MAX = 65504.0


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = x.code.value(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.code.fma(x, total, coefficient)
    return total


def exp(x: Value) -> Value:
    """Saturates beyond ±80, so that it is never infinite or subnormal."""
    code = x.code
    x = code.min(code.max(x, -80.0), 80.0)
    rounded = code.fma(x, math.log2(math.e), ROUNDER)
    whole = rounded - ROUNDER
    rest = code.fma(whole, -LN2_LOW, code.fma(whole, -LN2_HIGH, x))
    series = polynomial(rest, [1 / math.factorial(power) for power in range(7)])
    return (series.bitcast(I32) + (rounded.bitcast(I32) << 23)).bitcast(F32)


def softmax_weight(x: Value) -> Value:
    """exp(x) for x <= 0. Exactly zero far down, where products would turn subnormal and slow."""
    code = x.code
    rounded = code.fma(x, math.log2(math.e), ROUNDER)
    series = polynomial(code.fma(x, math.log2(math.e), ROUNDER - rounded), POWERS_OF_TWO)
    power = (series.bitcast(I32) + (rounded.bitcast(I32) << 23)).bitcast(F32)
    return code.select(x < -60.0, 0.0, power)


def log(x: Value) -> Value:
    """For positive, normal numbers."""
    code, bits = x.code, x.bitcast(I32)
    exponent = ((bits + (0x3F800000 - 0x3F3504F3)) >> 23) - 127  # leaves a mantissa between √½ and √2
    mantissa = (bits - (exponent << 23)).bitcast(F32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = ratio * polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)])
    return code.fma(exponent.sitofp(F32), math.log(2), series)


def soft_cap(x: Value, cap: Value) -> Value:
    """cap * tanh(x / cap)"""
    return cap - (cap * 2.0) / (exp(x * (2.0 / cap)) + 1.0)


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(x * -1.0) + 1.0)


def softplus(x: Value) -> Value:
    """log(1 + exp(x)), by a series that stays precise where the result is tiny."""
    small = exp(x.code.intrinsic("fabs", x) * -1.0)
    ratio = small / (small + 2.0)
    return x.code.fma(ratio, polynomial(ratio * ratio, [2 / odd for odd in range(1, 16, 2)]), x.code.max(x, 0.0))


def gated(gate: Value, up: Value, activation: Activation | Clamp | None) -> Value:
    code = gate.code
    if not isinstance(activation, Clamp):
        return (activate(gate, activation) if activation else gate) * up
    limit = code.value(float(activation.limit))
    gate, up = code.min(limit, gate), code.max(limit * -1.0, code.min(limit, up))  # in this order, NaN stays NaN
    return gate * sigmoid(gate * float(activation.alpha)) * (up + 1.0)


def activate(x: Value, activation: Activation) -> Value:
    code = x.code
    match activation:
        case "relu":
            return code.max(x, 0.0)
        case "silu":
            return x / (exp(x * -1.0) + 1.0)
        case "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u
            return x / (exp(x * code.fma(x * x, 0.044715, 1.0) * -math.sqrt(8 / math.pi)) + 1.0)
        case "gelu":  # erfc by Abramowitz and Stegun's formula 7.1.26, within 1.5e-7
            t = 1.0 / code.fma(code.intrinsic("fabs", x), 0.3275911 * math.sqrt(0.5), 1.0)
            series = polynomial(t, [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
            tail = series * exp(x * x * -0.5) * 0.5
            return x * code.select(x < 0.0, tail, 1.0 - tail)


def stored_as(dtype: torch.dtype) -> Type:
    return {4: F32, 2: I16, 1: I8}[dtype.itemsize]


def widen(stored: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float32:
        return stored
    if dtype == torch.bfloat16:
        return (stored.zext(I32) << 16).bitcast(F32)
    if stored.code.target.converts_float16:
        return stored.bitcast(F16).fpext(F32)
    bits = stored.zext(I32)
    return (((bits & 0x8000) << 16) | ((bits & 0x7FFF) << 13)).bitcast(F32) * 2.0**112


def widen_subnormal(stored: Value) -> Value:
    """`widen` for float16 that are often subnormal. It multiplies no subnormal float32, which is very slow."""
    if stored.code.target.converts_float16:
        return widen(stored, torch.float16)
    bits = stored.zext(I32)
    as_normal = (((bits & 0x7FFF) << 13) + (112 << 23)).bitcast(F32)
    size = stored.code.min(as_normal, as_normal * 2.0 - 2.0**-14)
    return (((bits & 0x8000) << 16) | size.bitcast(I32)).bitcast(F32)


def narrow(x: Value, dtype: torch.dtype) -> Value:
    """Round to the nearest, ties to even. float16 saturates."""
    code = x.code
    if dtype == torch.float32:
        return x
    if dtype == torch.bfloat16:
        return _round_off(x.bitcast(I32), 16).trunc(I16)
    x = code.min(code.max(x, -FLOAT16_MAX), FLOAT16_MAX)
    if code.target.converts_float16:
        return x.fptrunc(F16).bitcast(I16)
    bits = (x * 2.0**-112).bitcast(I32)
    return (((bits >> 16) & 0x8000) | _round_off(bits & 0x7FFFFFFF, 13)).trunc(I16)


def _round_off(bits: Value, dropped: int) -> Value:
    return (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) >> dropped


def total(values: Pointer, count: Value | int, about: Value | None = None) -> Value:
    """The sum of the values, or of their squared distances from `about`."""
    code = values.code
    sums = code.variable(code.spread(0.0))
    for index, mask in code.vectors(count):
        term = (values + index).load(mask)
        if about is not None:
            term = (term - about) * (term - about)
        sums.value += term if mask is None else code.select(mask, term, 0.0)
    return sums.value.fold(Value.__add__)


def inverse_rms(values: Pointer, count: Value, mean: Value, eps: Value) -> Value:
    variance = total(values, count, about=mean) / count.sitofp(F32)
    return 1.0 / values.code.intrinsic("sqrt", variance + eps)
