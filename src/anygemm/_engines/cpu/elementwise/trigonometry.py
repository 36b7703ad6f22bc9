"""Vector code for sin and cos, which is accurate for every finite argument."""

from __future__ import annotations

import functools
import math

from ...._runtime.ir import F64, I64, U64, Type, Value
from .elementary import polynomial

# π/2 in three parts. Below the limit, a count of quarter turns times either of the first two is exact.
_QUARTER_TURN = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_NEAR_LIMIT = 2.0**19
_TERMS = {32: 6, 64: 9}  # of each Taylor series
_WINDOW = Type("uint", 192)  # the bits of 1/2π that matter to one argument
_TABLE_BITS, _TABLE_WORDS = 1160, 19


def sin(x: Value) -> Value:
    return _wave(x, 0)


def cos(x: Value) -> Value:
    return _wave(x, 1)


def _wave(x: Value, phase: int) -> Value:
    """The sine of x plus `phase` quarter turns."""
    quarters, rest = _reduced(x.to(F64))
    quarters, rest = quarters.to(Type("int", x.type.bits)) + phase, rest.to(x.type.scalar)
    terms = range(_TERMS[x.type.bits])
    sine = rest * polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cosine = polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n) for n in terms])
    value = (quarters & 1).equals(0).where(sine, cosine)
    return (quarters & 2).equals(0).where(value, -value)


def _reduced(x: Value) -> tuple[Value, Value]:
    """The nearest count of quarter turns, of which two bits are right, and the angle that is left."""
    f, rounder, size = x.function, 1.5 * 2.0**52, x.type.size
    shifted, rest = x.times_plus(2 / math.pi, rounder), x
    for part in _QUARTER_TURN:
        rest = (shifted - rounder).times_plus(-part, rest)
    arguments, counts, rests = (f.stack(size) for _ in range(3))
    counts.store(shifted.view(I64))
    rests.store(rest)
    with f.when(_is_far(x).any()):
        arguments.store(x)
        table = f.stack(8 * _TABLE_WORDS)
        table.store(f.vector(U64, _turns_in_a_radian()))
        for lane in f.range(0, size, 8):
            with f.when(_is_far(argument := (arguments + lane).load(F64))):
                for place, value in zip((counts, rests), _reduced_exactly(argument, table), strict=True):
                    (place + lane).store(value)
    return counts.load(I64[x.lanes]), rests.load(x.type)


def _is_far(x: Value) -> Value:
    return (abs(x) >= _NEAR_LIMIT) & (abs(x) < math.inf)


def _reduced_exactly(x: Value, table: Value) -> tuple[Value, Value]:
    """Payne and Hanek's method: the bits of 1/2π that would only add whole turns are skipped."""
    bits = abs(x).view(I64)
    exponent = (bits >> 52) - 1075
    whole = (bits & (1 << 52) - 1 | 1 << 52) << (exponent & 7)
    window = (table + ((_TABLE_BITS - _WINDOW.bits) // 8 - (exponent >> 3))).load(_WINDOW)
    turns = whole.to(_WINDOW) * window
    quarters = ((turns >> 189).to(I64) + 1) >> 1
    high, low = (turns >> 126).to(I64), (turns >> 62).to(U64)
    rest = (high.to(F64) + low.to(F64) * 2.0**-64) * (math.pi / 2 * 2.0**-64)
    return (x < 0.0).where(-quarters, quarters), (x < 0.0).where(-rest, rest)


@functools.cache
def _turns_in_a_radian() -> list[int]:
    """The words of 2^_TABLE_BITS / 2π, lowest first. π comes from Machin's formula."""
    one = 1 << _TABLE_BITS + 64

    def arccot(x: int) -> int:
        return sum(
            (1 - 2 * (n % 2)) * (one // (x ** (2 * n + 1) * (2 * n + 1))) for n in range(_TABLE_BITS // 4)
        )

    turns = (one << _TABLE_BITS) // (32 * arccot(5) - 8 * arccot(239))
    return [turns >> 64 * word & (1 << 64) - 1 for word in range(_TABLE_WORDS)]
