"""LLVM's scalar and vector types. Unlike LLVM's, the integers know their sign."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Literal

_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}


@dataclass(frozen=True, slots=True)
class Type:
    kind: Literal["int", "uint", "float", "bfloat", "ptr", "void"]
    bits: int
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        if self.lanes:
            return f"<{self.lanes} x {self.scalar}>"
        if self.is_integer:
            return f"i{self.bits}"
        return _FLOAT_NAMES[self.bits] if self.kind == "float" else self.kind

    def __getitem__(self, lanes: int) -> Type:
        """`F32[8]` is a vector of eight, and `F32[0]` the scalar."""
        return Type(self.kind, self.bits, lanes)

    @property
    def scalar(self) -> Type:
        return self[0]

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def size(self) -> int:
        return self.bits // 8 * max(self.lanes, 1)

    @property
    def suffix(self) -> str:
        """This type as it is spelt in the name of an overloaded intrinsic."""
        element = f"{'i' if self.is_integer else 'f'}{self.bits}"
        return f"v{self.lanes}{element}" if self.lanes else element

    def literal(self, number: float) -> str:
        if self.lanes:
            return f"splat ({self.scalar} {self.scalar.literal(number)})"
        if self.kind == "ptr":
            return f"inttoptr (i64 {number} to ptr)" if number else "null"
        if self.is_integer:
            half = 1 << self.bits - 1
            return str((int(number) + half) % (2 * half) - half)
        if self.bits == 32:
            try:
                (number,) = struct.unpack("f", struct.pack("f", number))
            except OverflowError:
                number *= float("inf")
        return f"0x{struct.pack('>d', number).hex()}"


VOID = Type("void", 0)
POINTER = Type("ptr", 64)
BOOL = Type("uint", 1)
I8, I16, I32, I64 = (Type("int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("uint", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
