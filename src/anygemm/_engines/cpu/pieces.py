"""Code that cuts elements too wide for AMX into narrow pieces, whose products add up to the exact product.

An element becomes one 32-bit word of pieces. Each word of `b` is multiplied by several arrangements of a
word of `a`, so that each piece meets every other that matters.
"""

from __future__ import annotations

from ..._runtime.ir import F32, U8, U32, Value

_TOP_HALF = 0xFFFF0000


def of_b(elements: Value) -> Value:
    """An integer is four bytes already. A float32 that holds a float16 is the sum of two bfloat16."""
    if elements.type.is_integer:
        return elements
    bits = elements.view(U32)
    high = bits & _TOP_HALF
    low, half = (elements - high.view(F32)).view(U32), (elements * 0.5).view(U32)
    # A piece of 0 would turn an infinity in the other operand into NaN, so then each piece is half.
    return bits.equals(high).where(half | half >> 16, high | low >> 16)


def arrangements_of_a(elements: Value) -> list[Value]:
    """Of floats: the pieces in both orders. Of integers: the i-th gives the terms that count 256**i."""
    words = of_b(elements).view(U32)
    if not elements.type.is_integer:
        return [words, words << 16 | words >> 16]
    backwards = words.view(U8).shuffle(lane ^ 3 for lane in range(4 * words.lanes)).view(U32)
    return [backwards >> shift for shift in (24, 16, 8, 0)]
