"""Code that converts vectors between element types.

A stored vector holds an array's bits: integers for bool and for floats of under 32 bits, and alternating
real and imaginary lanes for complex numbers. Decoding gives a value that arithmetic works on.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...._core import dtypes
from ...._core.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT8_MAX, FLOAT16, DType
from ...._runtime.ir import BOOL, F16, F32, F64, I32, U8, U16, U32, U64, Type, Value, Variable
from ..isa import Isa
from . import instructions
from .shuffles import interleave

E4M3_SHORTFALL = 256.0


class _Format(NamedTuple):
    exponent_bits: int
    fraction_bits: int
    nan: int

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1


_FORMATS = {
    FLOAT8_E4M3: _Format(4, 3, 0x7F),
    FLOAT8_E5M2: _Format(5, 2, 0x7E),
    FLOAT16: _Format(5, 10, 0x7E00),
    BFLOAT16: _Format(8, 7, 0x7FC0),
}


def storage(dtype: DType, elements: int = 0) -> Type:
    """The IR type that holds that many elements as they lie in memory; with no count, one lane's."""
    if dtype.kind == "complex":
        return storage(dtype.real, 2 * elements)
    if dtype.kind == "float" and dtype not in _FORMATS:
        return Type("float", 8 * dtype.size, elements)
    return Type("int" if dtype.kind == "int" and dtype.signed else "uint", 8 * dtype.size, elements)


def arithmetic(dtype: DType) -> Type:
    """The type of one decoded lane."""
    return BOOL if dtype is dtypes.BOOL else F32 if dtype in _FORMATS else storage(dtype)


def decode(stored: Value, dtype: DType, isa: Isa) -> Value:
    """Converts stored elements to the type that arithmetic is done in. This is exact for every type."""
    if dtype is dtypes.BOOL:
        return stored.differs(0)
    if dtype is BFLOAT16:
        return (stored.to(U32) << 16).view(F32)
    if dtype is FLOAT16:
        return _decode_half(stored, isa)
    if dtype is FLOAT8_E5M2:
        return _decode_half(stored.to(U16) << 8, isa)
    if dtype is FLOAT8_E4M3:
        return decode_small_e4m3(stored, isa) * E4M3_SHORTFALL
    return stored


def decode_small_e4m3(stored: Value, isa: Isa) -> Value:
    """Values that are `E4M3_SHORTFALL` times too small, as the same bits are in a float16."""
    half = (stored.view(Type("int", 8)).to(U16) << 7) & 0xBF80
    return _decode_half(half | (half + 0x80) & 0x4000, isa)  # adding 1 carries out of NaN alone


def cast(value: Value, dtype: DType) -> Value:
    """Convert a decoded value as C would."""
    if dtype is dtypes.BOOL:
        return value.differs(0)
    converted = value.to(arithmetic(dtype))
    return converted.frozen() if value.type.kind == "float" and dtype.kind == "int" else converted


def encode(value: Value, dtype: DType, isa: Isa) -> Value:
    """Convert for a store: round once, half to even; saturate integers and float8."""
    if dtype is dtypes.BOOL:
        return value.differs(0).to(U8)
    if dtype.kind == "int":
        return _round_to_integer(value, dtype) if value.type.kind == "float" else _saturate(value, dtype)
    if dtype not in _FORMATS:
        return value.to(storage(dtype))
    if value.type.is_integer and value.type.bits == 64:
        # Bits that float64 would round away leave one sticky bit instead, so that there is one rounding.
        value = (abs(value) >= 1 << 53).where((value | (value & 0x7FF) + 0x7FF) & ~0x7FF, value)
    if value.type.is_integer:
        value = value.to(F32 if value.type.bits <= 16 else F64)
    if value.type.bits == 32 and dtype is FLOAT16 and isa.converts_half:
        return value.to(F16).view(U16)
    if value.type.bits == 32 and dtype is BFLOAT16:
        return _round_to_bfloat16(value, isa)
    return _round_to_small_float(value, dtype)


def restore(stored: Value, source: DType, wanted: DType, isa: Isa) -> Value:
    """Convert a stored vector of a product's operand to the stored form of a type that holds its values."""
    if source is wanted and source is not dtypes.BOOL:  # any byte but 0 is true
        return stored
    value = decode(stored, source, isa)
    if wanted is BFLOAT16:
        return (value.to(F32).view(U32) >> 16).to(U16)
    value = value.to(storage(wanted))
    if wanted.kind == "complex" and source.kind != "complex":
        return interleave([value, value.like(0)])
    return value


def conversion_cycles(source: DType, wanted: DType) -> float:
    """Roughly the cycles that `restore` takes for one vector."""
    if source is wanted:
        return 0.0
    widening = {FLOAT8_E4M3: 2.5, FLOAT8_E5M2: 0.8}.get(source, 0.5)
    return 2 * widening + 2.0 if wanted is BFLOAT16 else widening


def _decode_half(half: Value, isa: Isa) -> Value:
    if isa.converts_half:
        return half.view(F16).to(F32)
    bits = half.to(U32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + (magnitude >= 0x7C00).where(bits.like(224 << 23), 112 << 23)
    subnormal = (magnitude.view(I32).to(F32) * 2.0**-24).view(U32)
    return ((magnitude < 0x400).where(subnormal, normal) | (bits & 0x8000) << 16).view(F32)


def _round_to_bfloat16(value: Value, isa: Isa) -> Value:
    def by_integers() -> Value:
        bits = value.view(U32)
        return (value.is_nan().where(bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(U16)

    if "bf16" not in isa.units or value.lanes != 16:
        return by_integers()
    rounded = Variable(instructions.round_to_bfloat16(value))
    with value.function.when(instructions.has_subnormals(value)):
        rounded.value = by_integers()
    return rounded.value


def _round_to_small_float(value: Value, dtype: DType) -> Value:
    """Rounds with integer operations alone, as LLVM's own conversions become library calls."""
    small = _FORMATS[dtype]
    unsigned, fraction_bits, bias = (U32, 23, 127) if value.type.bits == 32 else (U64, 52, 1023)
    dropped = fraction_bits - small.fraction_bits
    # The first power of two past the range is encoded as infinity.
    magnitude = abs(value).at_most(FLOAT8_MAX.get(dtype, 2.0 ** (small.bias + 1)))
    bits = magnitude.view(unsigned)
    rebiased = bits - (bias - small.bias << fraction_bits)
    normal = rebiased + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped
    # Adding this power of two rounds to a multiple of the smallest subnormal, and leaves it in the low bits.
    aligner = magnitude.like(2.0 ** (1 - small.bias + dropped))
    subnormal = (magnitude + aligner).view(unsigned) - aligner.view(unsigned)
    rounded = value.is_nan().where(small.nan, (magnitude < 2.0 ** (1 - small.bias)).where(subnormal, normal))
    sign = value.view(unsigned) >> value.type.bits - 1 << 8 * dtype.size - 1
    return (rounded | sign).to(storage(dtype))


def _round_to_integer(value: Value, dtype: DType) -> Value:
    low, high = dtype.limits
    fraction_bits = 23 if value.type.bits == 32 else 52
    whole = 2.0**fraction_bits  # every float from here up is an integer
    value = value.is_nan().where(0.0, value).at_least(low)
    if high < whole / 2:
        shifted = value.at_most(high) + 1.5 * whole  # the low bits are now the rounded integer
        return shifted.view(Type("int", value.type.bits)).to(storage(dtype))
    offset = value.like(whole).intrinsic("copysign", value)
    rounded = (abs(value) < whole).where(value + offset - offset, value)
    return (rounded >= math.ldexp(1, high.bit_length())).where(high, rounded.to(storage(dtype)))


def _saturate(value: Value, dtype: DType) -> Value:
    low, high = dtype.limits
    signed = value.type.kind == "int"
    if signed and low > -(1 << value.type.bits - 1):
        value = value.at_least(low)
    if high < (1 << value.type.bits - signed) - 1:
        value = value.at_most(high)
    return value.to(storage(dtype))
