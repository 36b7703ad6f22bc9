"""Writes modules, functions and their values. An operator on values appends an instruction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NoReturn, TypeAlias

from .types import BOOL, I32, I64, POINTER, VOID, Type

Operand: TypeAlias = "Value | int | float"


def _operator(opcodes: str) -> Callable[[Value, Operand], Value]:
    """`opcodes` come in the order "signed unsigned float"."""
    return lambda x, y: x.function.emit(x.type, f"{x._pick(opcodes)} {x}, {x.like(y).name}")


def _comparison(predicates: str) -> Callable[[Value, Operand], Value]:
    def compare(x: Value, y: Operand) -> Value:
        opcode = f"{x._pick('icmp icmp fcmp')} {x._pick(predicates)}"
        return x.function.emit(BOOL[x.lanes], f"{opcode} {x}, {x.like(y).name}")

    return compare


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

    _add = _operator("add add fadd")
    _subtract = _operator("sub sub fsub")
    __mul__ = __rmul__ = _operator("mul mul fmul")
    __truediv__ = _operator("sdiv udiv fdiv")
    __floordiv__ = _operator("udiv udiv")  # of counts and indices, which are never negative
    __mod__ = _operator("urem urem")
    __and__ = _operator("and and")
    __or__ = _operator("or or")
    __xor__ = _operator("xor xor")
    __lshift__ = _operator("shl shl")
    __rshift__ = _operator("ashr lshr")
    __lt__ = _comparison("slt ult olt")
    __le__ = _comparison("sle ule ole")
    __gt__ = _comparison("sgt ugt ogt")
    __ge__ = _comparison("sge uge oge")
    equals = _comparison("eq eq oeq")
    differs = _comparison("ne ne une")

    def __add__(self, other: Operand) -> Value:
        if self.type.kind != "ptr":
            return self._add(other)
        offset = other if isinstance(other, Value) else self.function.constant(I64, other)
        return self.function.emit(self.type, f"getelementptr i8, {self}, {offset}")

    __radd__ = __add__

    def __sub__(self, other: Operand) -> Value:
        return self + -other if self.type.kind == "ptr" else self._subtract(other)

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}") if self.type.kind == "float" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def is_nan(self) -> Value:
        return self.differs(self)

    def any(self) -> Value:
        """Whether this condition holds in some lane."""
        name = f"llvm.vector.reduce.or.{self.type.suffix}"
        return self.function.call(name, BOOL, self) if self.lanes else self

    def bits(self) -> Value:
        """This condition as an int64, with lane 0 in the lowest bit."""
        packed = Type("uint", self.lanes)
        return self.function.emit(packed, f"bitcast {self} to {packed}").to(I64)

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


class Module:
    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}

    def function(self, name: str, *parameters: Type, result: Type = VOID, exported: bool = False) -> Function:
        self.functions[name] = Function(self, name, parameters, result, exported)
        return self.functions[name]

    def __str__(self) -> str:
        """The text of the module. Its functions refer to attribute group 0, which the compiler supplies."""
        outside = [line for name, line in self.declarations.items() if name not in self.functions]
        return "\n".join([*outside, *map(str, self.functions.values())])


class Variable:
    """A value that can be assigned again. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        self._type, self._cell = initial.type, initial.function.stack(initial.type.size or 1)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._cell.load(self._type)

    @value.setter
    def value(self, value: Value) -> None:
        if value.type != self._type:
            raise TypeError(f"a variable of {self._type!r} is given {value.type!r}")
        self._cell.store(value)


class Function:
    def __init__(self, module: Module, name: str, parameters: Sequence[Type], result: Type, exported: bool):
        self.module, self.name, self.result, self.exported = module, name, result, exported
        self.arguments = [Value(self, type, f"%a{index}") for index, type in enumerate(parameters)]
        self._allocations: list[str] = []
        self._body: list[str] = []
        self._serial = count()

    def __str__(self) -> str:
        linkage = "" if self.exported else "internal"
        head = f"define {linkage} {self.result} @{self.name}({', '.join(map(str, self.arguments))}) #0 {{"
        end = "ret void" if self.result == VOID else "unreachable"
        return "\n".join([head, *self._allocations, *self._body, end, "}"])

    def emit(self, type: Type, instruction: str) -> Value:
        name = f"%v{next(self._serial)}"
        self._body.append(instruction if type == VOID else f"{name} = {instruction}")
        return Value(self, type, name)

    def constant(self, type: Type, number: float) -> Value:
        return Value(self, type, type.literal(number))

    def index(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(I64, number)

    def vector(self, element: Type, numbers: Sequence[float]) -> Value:
        lanes = ", ".join([f"{element} {element.literal(number)}" for number in numbers])
        return Value(self, element[len(numbers)], f"<{lanes}>")

    def stack(self, size: int) -> Value:
        """Uninitialised bytes, aligned to a cache line, that live until the function returns."""
        name = f"%s{next(self._serial)}"
        self._allocations.append(f"{name} = alloca [{size} x i8], align 64")
        return Value(self, POINTER, name)

    def address_of(self, symbol: Function | str) -> Value:
        """Of a function of this module, or of a variable outside it."""
        if isinstance(symbol, str):
            self.module.declarations[symbol] = f"@{symbol} = external global i8"
        return Value(self, POINTER, f"@{symbol if isinstance(symbol, str) else symbol.name}")

    def call(self, callee: Function | Value | str, result: Type = VOID, *arguments: Value | int) -> Value:
        """Call a function of this module, a pointer, or an intrinsic or outside symbol. Numbers are int64."""
        values = [self.index(argument) for argument in arguments]
        if isinstance(callee, str):
            types = ", ".join(str(value.type) for value in values)
            self.module.declarations[callee] = f"declare {result} @{callee}({types})"
            name = f"@{callee}"
        else:
            name = callee.name if isinstance(callee, Value) else f"@{callee.name}"
        return self.emit(result, f"call {result} {name}({', '.join(map(str, values))})")

    def pin(self, values: Sequence[Value], register_class: str) -> list[Value]:
        """The same values, computed by here and in registers, before any later load. It emits no instruction.

        `register_class` is a constraint of inline assembly, such as "x". With none, nothing is pinned.
        """
        if not register_class:
            return list(values)
        types = ", ".join(str(value.type) for value in values)
        constraints = ",".join(
            [*[f"={register_class}"] * len(values), *map(str, range(len(values))), "~{memory}"]
        )
        result = types if len(values) == 1 else f"{{{types}}}"
        call = f'call {result} asm sideeffect "", "{constraints}"({", ".join(map(str, values))})'
        pinned = self.emit(values[0].type, call)
        if len(values) == 1:
            return [pinned]
        fields = enumerate(values)
        return [
            self.emit(value.type, f"extractvalue {result} {pinned.name}, {index}") for index, value in fields
        ]

    def return_(self, value: Operand) -> None:
        self._body.append(f"ret {self.constant(self.result, 0).like(value)}")
        self._body.append(f"{self._label()}:")

    def range(
        self, start: Value | int, stop: Value | int | None = None, step: Value | int = 1
    ) -> Iterator[Value]:
        """`for i in f.range(n)` writes a loop: the Python body runs once, and `step` is positive."""
        start, stop = (0, start) if stop is None else (start, stop)
        counter = Variable(self.index(start))
        with self.when(counter.value < stop):
            body, after = self._label(), self._label()
            self._enter(body)
            index = counter.value
            yield index
            counter.value = following = self.emit(I64, f"add nsw {index}, {self.index(step).name}")
            self._branch(following < stop, body, after, after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._label(), self._label()
        self._branch(condition, body, after, body)
        yield
        self._enter(after)

    def either(self, condition: Value) -> Iterator[bool]:
        """`for holds in f.either(c)` writes both arms of a branch, with `holds` known in each."""
        first, second, after = self._label(), self._label(), self._label()
        self._branch(condition, first, second, first)
        yield True
        self._body += [f"br label %{after}", f"{second}:"]
        yield False
        self._enter(after)

    @contextmanager
    def loop(self) -> Iterator[Callable[[Value], None]]:
        """`with f.loop() as leave_if` repeats the body until it leaves that way, or returns."""
        body, after = self._label(), self._label()

        def leave_if(condition: Value) -> None:
            rest = self._label()
            self._branch(condition, after, rest, rest)

        self._enter(body)
        yield leave_if
        self._body += [f"br label %{body}", f"{after}:"]

    def _label(self) -> str:
        return f"b{next(self._serial)}"

    def _enter(self, label: str) -> None:
        self._body += [f"br label %{label}", f"{label}:"]

    def _branch(self, condition: Value, taken: str, other: str, following: str) -> None:
        self._body += [f"br {condition}, label %{taken}, label %{other}", f"{following}:"]
