"""Vector code for the epilogue's transcendental functions, in float32 and float64.

LLVM's own become a scalar library call for each lane.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...._runtime.ir import F32, I32, I64, Type, Value


class _Precision(NamedTuple):
    integer: Type
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]  # a high part whose small multiples are exact, and the rest
    exp_terms: int  # of each Taylor series
    log_terms: int
    erf_terms: int
    erfc_limit: float  # from here on erfc is far below the type's eps
    # The Chebyshev interpolant of erfc(x)·exp(x²)/t up to that limit, in powers of t - 5/8; t = 1/(1 + x/2).
    erfc: tuple[float, ...]


# fmt: off
_PRECISIONS = {
    32: _Precision(I32, 23, 127, (0.693359375, -2.1219444005469057e-4), 7, 5, 6, 4.6, (
        0.6056599313832535, 0.8322788825228887, 0.595819257696017, 0.04763344298947488,
        -0.2106567983321813, -0.019838021058205157, 0.09848365160187832, -0.023398387057895265,
    )),
    64: _Precision(I64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), 13, 11, 12, 6.4, (
        0.6056598670867837, 0.8322779027451866, 0.5958372793564651, 0.047705442967633606,
        -0.21146591525569486, -0.020967520597006184, 0.11040578440080691, -0.022391069199048163,
        -0.057049099898121715, 0.04467886863219713, 0.011082923448011903, -0.03963207014531425,
        0.022439334798597107, 0.011738922265633932, -0.029080431430970662, 0.018106791172289038,
        0.010513818957972081, -0.026091043395197477, 0.005479788215093801, 0.012175418915372003,
    )),
}

# Minimax fits for float32 GELU: log2 Φ(-x) up to the limit, weighted by its effect on the result (4e-8 at
# worst), and 2ˣ from -½ to ½ (9e-8 of the result).
_TAIL_LIMIT = 6.0
_LOG2_TAIL = (
    -1.0, -1.151108851375602, -0.4591672042622705, -0.05264340839170857, 0.007301606685495468,
    -0.00033385872708072833, -0.00010029377209933021, 2.0681519289939e-05, -1.2438044912910229e-06,
)
_EXP2 = (
    1.0, 0.6931469775691271, 0.24022242024260412, 0.05550733752799464, 0.009671516667576308,
    0.001326473873248104,
)
# fmt: on


def exp(x: Value) -> Value:
    p = _PRECISIONS[x.type.bits]
    limit = (p.bias + p.fraction_bits + 2) * math.log(2)  # past it the result is 0 or infinity
    power, excess = _reduce(x.at_most(limit).at_least(-limit))
    half = power >> 1  # two factors, so that the result may overflow or be subnormal
    return (excess + 1.0) * _two_to(half, x) * _two_to(power - half, x)


def share_of_one(x: Value) -> Value:
    """exp(x) for x up to 0, as a term of a sum that holds a 1. Tiny terms are raised above subnormals."""
    power, excess = _reduce(x.at_least(-64.0))
    scale = _two_to(power, x)
    return excess.times_plus(scale, scale)


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(-x) + 1.0)


def tanh(x: Value) -> Value:
    power, excess = _reduce(abs(x).at_most(20.0) * 2.0)
    scale = _two_to(power, x)
    expm1 = excess.times_plus(scale, scale - 1.0)
    return (expm1 / (expm1 + 2.0)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    p = _PRECISIONS[x.type.bits]
    subnormal = x < 2.0 ** (1 - p.bias)
    bits = subnormal.where(x * 2.0**p.fraction_bits, x).view(p.integer)
    power = bits - x.like(math.sqrt(0.5)).view(p.integer) >> p.fraction_bits
    fraction = (bits - (power << p.fraction_bits)).view(x.type.scalar)  # between √½ and √2
    exponent = power.to(I32).to(x.type.scalar) - subnormal.where(x.like(p.fraction_bits), 0.0)
    s = (fraction - 1.0) / (fraction + 1.0)
    atanh = s * polynomial(s * s, [2 / (2 * term + 1) for term in range(p.log_terms)])
    result = exponent.times_plus(p.ln2[0], exponent.times_plus(p.ln2[1], atanh))
    result = (x > 0.0).where(result, x.equals(0.0).where(x.like(-math.inf), math.nan))
    return x.equals(math.inf).where(x, result)


def erf(x: Value) -> Value:
    p = _PRECISIONS[x.type.bits]
    series = [
        2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(p.erf_terms)
    ]
    far = (1.0 - _erfc(abs(x).at_most(p.erfc_limit), 1.0, 1.0)).intrinsic("copysign", x)
    return (abs(x) < 0.5).where(x * polynomial(x * x, series), far)


def gelu(x: Value) -> Value:
    """max(x, 0) - |x|·Φ(-|x|), where Φ is the normal distribution."""
    limit = _TAIL_LIMIT if x.type.bits == 32 else _PRECISIONS[64].erfc_limit * math.sqrt(2)
    magnitude = abs(x).at_most(limit)
    tail = _quick_tail(magnitude) if x.type.bits == 32 else _erfc(magnitude, math.sqrt(0.5), 0.5)
    return (abs(x) < limit).where(-magnitude, 0.0).times_plus(tail, x.at_least(0.0))


def _quick_tail(x: Value) -> Value:
    """Φ(-x) in float32, with no division."""
    exponent = polynomial(x, _LOG2_TAIL)
    shifted = exponent + 1.5 * 2.0**23
    fraction = polynomial(exponent - (shifted - 1.5 * 2.0**23), _EXP2)
    return (fraction.view(I32) + (shifted.view(I32) << 23)).view(F32)


def _erfc(x: Value, inner: float, outer: float) -> Value:
    """`outer * erfc(inner * x)`, from 0 to the precision's limit."""
    t = 1.0 / x.times_plus(inner / 2, 1.0)
    ratio = polynomial(t - 0.625, [outer * factor for factor in _PRECISIONS[x.type.bits].erfc])
    # The error of a one-step reduction grows with x, but more slowly than the result shrinks.
    power, excess = _reduce(x * x * -round(inner * inner, 1), steps=1)
    scale = _two_to(power, x) * t
    return excess.times_plus(scale, scale) * ratio


def _reduce(x: Value, steps: int = 2) -> tuple[Value, Value]:
    """An integer n and a small q such that exp(x) is 2ⁿ·(1 + q)."""
    p = _PRECISIONS[x.type.bits]
    rounder = x.like(1.5 * 2.0**p.fraction_bits)
    shifted = x.times_plus(1 / math.log(2), rounder)
    rest, whole = x, shifted - rounder
    for part in p.ln2 if steps == 2 else (math.log(2),):
        rest = whole.times_plus(-part, rest)
    series = polynomial(rest, [1 / math.factorial(term) for term in range(2, p.exp_terms + 1)])
    return shifted.view(p.integer) - rounder.view(p.integer), series.times_plus(rest * rest, rest)


def _two_to(power: Value, model: Value) -> Value:
    p = _PRECISIONS[model.type.bits]
    return (power + p.bias << p.fraction_bits).view(model.type.scalar)


def polynomial(x: Value, factors: Sequence[float]) -> Value:
    """Evaluates a polynomial, whose coefficients come lowest power first."""
    result = x.like(factors[-1])
    for factor in reversed(factors[:-1]):
        result = result.times_plus(x, factor)
    return result
