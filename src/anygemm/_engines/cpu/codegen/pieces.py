"""Code that cuts elements too wide for AMX into narrow pieces, whose products add up to the exact product.

Each 32-bit word of `b` is multiplied by several arrangements of the pieces of `a`, so that each piece meets
every other that matters. The two words of a 64-bit integer are two columns to AMX, and so are its sums.
"""

from __future__ import annotations

from ...._runtime.ir import F32, U8, U32, Type, Value

_TOP_HALF = 0xFFFF0000


def of_b(elements: Value) -> Value:
    """Cuts each float16, held as float32, into two bfloat16. Integers are bytes already, and stay."""
    if elements.type.is_integer:
        return elements
    bits = elements.view(U32)
    high = bits & _TOP_HALF
    low, half = (elements - high.view(F32)).view(U32), (elements * 0.5).view(U32)
    # A piece of 0 would turn an infinity in the other operand into NaN, so then each piece is half.
    return bits.equals(high).where(half | half >> 16, high | low >> 16)


def arrangements_of_a(elements: Value) -> list[Value]:
    """For floats, the two pieces in both orders. For integers, the bytes whose products weigh 256**i."""
    if not elements.type.is_integer:
        words = of_b(elements).view(U32)
        return [words, words << 16 | words >> 16]
    size = elements.type.scalar.size
    backwards = elements.view(U8).shuffle(lane ^ size - 1 for lane in range(elements.type.size))
    return [(backwards.view(Type("uint", 8 * size)) >> 8 * byte).to(U32) for byte in reversed(range(size))]
