"""Values of a function being written. Each operator appends an instruction and returns its result."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NoReturn, TypeAlias

from .types import BOOL, I32, I64, VOID, Type

if TYPE_CHECKING:
    from .function import Function

Operand: TypeAlias = "Value | int | float"


class Value:
    """Python numbers take the type of the value they meet, and scalars spread over a vector's lanes.

    Integers wrap. Adding to a pointer moves it by bytes. Floats follow IEEE 754 and are never reassociated.
    """

    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, type: Type, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> NoReturn:
        raise TypeError("a generated value has no truth at generation time: use Function.when or Value.where")

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def like(self, other: Operand) -> Value:
        """`other` with this value's type."""
        if not isinstance(other, Value):
            return self.function.constant(self.type, other)
        if self.lanes and not other.lanes:
            other = other.spread(self.lanes)
        if other.type != self.type:
            raise TypeError(f"{self.type!r} meets {other.type!r}")
        return other

    def _pick(self, opcodes: str) -> str:
        """Picks this value's opcode from a list in the order "signed unsigned float"."""
        return opcodes.split()[{"int": 0, "float": 2}.get(self.type.kind, 1)]

    def _binary(self, opcodes: str, other: Operand) -> Value:
        return self.function.emit(self.type, f"{self._pick(opcodes)} {self}, {self.like(other).name}")

    def _compare(self, predicates: str, other: Operand) -> Value:
        opcode = f"{self._pick('icmp icmp fcmp')} {self._pick(predicates)}"
        return self.function.emit(BOOL[self.lanes], f"{opcode} {self}, {self.like(other).name}")

    def __add__(self, other: Operand) -> Value:
        if self.type.kind != "ptr":
            return self._binary("add add fadd", other)
        offset = other if isinstance(other, Value) else self.function.constant(I64, other)
        return self.function.emit(self.type, f"getelementptr i8, {self}, {offset}")

    def __sub__(self, other: Operand) -> Value:
        return self + -other if self.type.kind == "ptr" else self._binary("sub sub fsub", other)

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self._binary("mul mul fmul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("sdiv udiv fdiv", other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Operand) -> Value:
        """Divides counts and indices, which are never negative."""
        return self._binary("udiv udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self._binary("urem urem", other)

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}") if self.type.kind == "float" else 0 - self

    def __and__(self, other: Operand) -> Value:
        return self._binary("and and", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return self._binary("shl shl", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary("ashr lshr", other)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("slt ult olt", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("sle ule ole", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("sgt ugt ogt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare("sge uge oge", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("eq eq oeq", other)

    def differs(self, other: Operand) -> Value:
        return self._compare("ne ne une", other)

    def is_nan(self) -> Value:
        return self.differs(self)

    def where(self, chosen: Operand, otherwise: Operand) -> Value:
        """`chosen` where this condition holds. Two Python numbers give an int64."""
        typed = [value for value in (chosen, otherwise) if isinstance(value, Value)]
        model = typed[0] if typed else self.function.constant(I64[self.lanes], 0)
        return self.function.emit(model.type, f"select {self}, {model.like(chosen)}, {model.like(otherwise)}")

    def at_most(self, limit: Operand) -> Value:
        """The lesser of the two; this value if either is NaN."""
        return (self > limit).where(limit, self)

    def at_least(self, limit: Operand) -> Value:
        return (self < limit).where(limit, self)

    def rounded_up(self, power_of_two: int) -> Value:
        """Rounds up to a multiple of `power_of_two`."""
        return self + (power_of_two - 1) & -power_of_two

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """Call an intrinsic whose arguments and result all have this value's type."""
        return self.function.call(f"llvm.{name}.{self.type.suffix}", self.type, self, *map(self.like, others))

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.type.kind == "float" else (self < 0).where(-self, self)

    def times_plus(self, factor: Operand, addend: Operand) -> Value:
        """Rounded once on targets that have a fused multiply-add, and twice on the others."""
        if self.type.kind == "float":
            return self.intrinsic("fmuladd", factor, addend)
        return self * factor + addend

    def to(self, element: Type) -> Value:
        """Convert each lane as C would."""
        old, new = self.type, element[self.lanes]
        if old.is_integer != new.is_integer:
            to_integer = "fptosi" if new.kind == "int" else "fptoui"
            opcode = self._pick(f"sitofp uitofp {to_integer}")
        elif old.bits == new.bits:
            return Value(self.function, new, self.name)
        else:
            opcode = self._pick("sext zext fpext" if new.bits > old.bits else "trunc trunc fptrunc")
        return self.function.emit(new, f"{opcode} {self} to {new}")

    def view(self, element: Type) -> Value:
        """The same bits as lanes of another type."""
        lanes = self.type.size // element.scalar.size
        new = element[lanes if self.lanes or lanes > 1 else 0]
        opcode = "ptrtoint" if self.type.kind == "ptr" else "bitcast"
        return self.function.emit(new, f"{opcode} {self} to {new}")

    def frozen(self) -> Value:
        """Some fixed value in each lane that an out-of-range conversion left undefined."""
        return self.function.emit(self.type, f"freeze {self}")

    def spread(self, lanes: int) -> Value:
        """This scalar in each of `lanes`."""
        return self.function.constant(self.type[1], 0).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, index: int) -> Value:
        return self.function.emit(self.type.scalar, f"extractelement {self}, i32 {index}")

    def with_lane(self, index: int, scalar: Value) -> Value:
        return self.function.emit(self.type, f"insertelement {self}, {scalar}, i32 {index}")

    def shuffle(self, indices: Iterable[int], other: Value | None = None) -> Value:
        """The given lanes of this vector followed by `other`."""
        mask = self.function.vector(I32, list(indices))
        second = f"{self.type} poison" if other is None else self.like(other)
        return self.function.emit(self.type[mask.lanes], f"shufflevector {self}, {second}, {mask}")

    def load(self, type: Type, mask: Value | None = None) -> Value:
        """Read through this pointer, which may be unaligned. Lanes outside `mask` are not read, and are 0."""
        if mask is None:
            return self.function.emit(type, f"load {type}, {self}, align 1")
        # LLVM before 22 needs the alignment as an argument, and later ones still read that form.
        alignment, zero = self.function.constant(I32, 1), self.function.constant(type, 0)
        return self.function.call(f"llvm.masked.load.{type.suffix}.p0", type, self, alignment, mask, zero)

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.function.emit(VOID, f"store {value}, {self}, align 1")
        else:
            name, alignment = f"llvm.masked.store.{value.type.suffix}.p0", self.function.constant(I32, 1)
            self.function.call(name, VOID, value, self, alignment, mask)

    def prefetch(self, level: int = 1) -> None:
        """Hint that this address will be read, from cache `level`. It never faults."""
        read, locality, data = (self.function.constant(I32, number) for number in (0, 4 - level, 1))
        self.function.call("llvm.prefetch.p0", VOID, self, read, locality, data)

    def atomic_load(self) -> Value:
        """All the atomic operations act on an aligned int64, and are sequentially consistent."""
        return self.function.emit(I64, f"load atomic i64, {self} seq_cst, align 8")

    def atomic(self, operation: str, operand: Value | int) -> Value:
        """Apply "add", "and", "xchg" and so on, and return the old value."""
        return self.function.emit(
            I64, f"atomicrmw {operation} {self}, {self.function.index(operand)} seq_cst"
        )

    def exchange_if(self, expected: Value | int, new: Value | int) -> Value:
        """Compare and swap; whether it swapped."""
        function = self.function
        pair = function.emit(
            I64, f"cmpxchg {self}, {function.index(expected)}, {function.index(new)} seq_cst seq_cst"
        )
        return function.emit(BOOL, f"extractvalue {{i64, i1}} {pair.name}, 1")
