"""The element types, and the rules that give a pair of them an accumulator and a result."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

Kind = Literal["bool", "int", "float", "complex"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """One instance per type, so types compare by identity."""

    name: str
    kind: Kind
    bits: int
    signed: bool = True
    eps: float = 0.0

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return parse, (self.name, "dtype")

    @cached_property
    def size(self) -> int:
        """In bytes, which is what strides count."""
        return self.bits // 8

    @property
    def numpy(self) -> np.dtype[Any]:
        if self in (BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2):
            import ml_dtypes

            scalar: type[np.generic] = getattr(ml_dtypes, self.name)
            return np.dtype(scalar)
        return np.dtype(self.name)

    @property
    def real(self) -> DType:
        """The type of one component: itself unless it is complex."""
        return FLOAT32 if self is COMPLEX64 else FLOAT64 if self is COMPLEX128 else self

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest value of an integer type."""
        bits = self.bits
        return (-(1 << bits - 1), (1 << bits - 1) - 1) if self.signed else (0, (1 << bits) - 1)


BOOL = DType("bool", "bool", 8, signed=False)
INT8, INT16, INT32, INT64 = (DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{n}", "int", n, signed=False) for n in (8, 16, 32, 64))
FLOAT8_E4M3 = DType("float8_e4m3fn", "float", 8, eps=2.0**-3)
FLOAT8_E5M2 = DType("float8_e5m2", "float", 8, eps=2.0**-2)
FLOAT16 = DType("float16", "float", 16, eps=2.0**-10)
BFLOAT16 = DType("bfloat16", "float", 16, eps=2.0**-7)
FLOAT32 = DType("float32", "float", 32, eps=2.0**-23)
FLOAT64 = DType("float64", "float", 64, eps=2.0**-52)
COMPLEX64 = DType("complex64", "complex", 64, eps=2.0**-23)
COMPLEX128 = DType("complex128", "complex", 128, eps=2.0**-52)

BY_NAME = {
    dtype.name: dtype
    for dtype in (
        *(FLOAT64, FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, COMPLEX128, COMPLEX64),
        *(INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, BOOL),
    )
}
FLOAT8_MAX = {FLOAT8_E4M3: 448.0, FLOAT8_E5M2: 57344.0}


def parse(dtype: Any, argument: str) -> DType:
    """Read a name or any framework's dtype. `argument` names it in the error."""
    name = str(dtype).removeprefix("torch.")
    if name not in BY_NAME:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError):
            name = repr(dtype)
    if name not in BY_NAME:
        raise TypeError(f"{argument} has the type {name}; the supported types are {', '.join(BY_NAME)}")
    return BY_NAME[name]


def as_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"an integer of {number.bit_length()} bits is too large to be a float") from None


class Typing(NamedTuple):
    """The types that a product of two operands works in."""

    accumulator: DType
    result: DType | None  # None: the caller must name one
    floating: DType  # what a real value becomes once it meets a float


@cache
def product_typing(a: DType, b: DType) -> Typing:
    if a.size == b.size == 1 and "float" in (a.kind, b.kind):
        return Typing(FLOAT32, None, FLOAT32)
    if a.size == b.size == 1:
        accumulator = BOOL if a is b is BOOL else INT32
        return Typing(accumulator, accumulator, FLOAT32)
    common = _promote(a, b)
    if common.kind == "int":
        return Typing(common, common, FLOAT64)
    accumulator = FLOAT32 if common.size == 2 else common
    return Typing(accumulator, common, accumulator.real)


def _promote(a: DType, b: DType) -> DType:
    narrow, wide = sorted((a, b), key=lambda dtype: dtype.size)
    if a is b or (narrow.size == 1 and wide.kind in ("float", "complex")):
        return wide
    if {a, b} == {FLOAT16, BFLOAT16}:
        return FLOAT32
    # NumPy has no rules for bfloat16 and float8: against what is left, they promote as float16 does.
    names = (FLOAT16.name if dtype.kind == "float" and dtype.size <= 2 else dtype.name for dtype in (a, b))
    return BY_NAME[np.result_type(*names).name]


def working_integer(accumulator: DType) -> DType:
    """The type of an epilogue's integers, beside these sums."""
    return accumulator if accumulator.kind == "int" else INT32 if accumulator.kind == "bool" else INT64
