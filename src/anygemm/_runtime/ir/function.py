"""Modules, functions and their control flow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from .types import I64, POINTER, VOID, Type
from .value import Operand, Value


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

    def return_(self, value: Operand | None = None) -> None:
        if value is None:
            self._body.append("ret void")
        else:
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
    def loop(self) -> Iterator[OpenLoop]:
        """Repeat the body until it leaves through `OpenLoop.leave_if`, or returns."""
        body, after = self._label(), self._label()
        self._enter(body)
        yield OpenLoop(self, after)
        self._body += [f"br label %{body}", f"{after}:"]

    def _label(self) -> str:
        return f"b{next(self._serial)}"

    def _enter(self, label: str) -> None:
        self._body += [f"br label %{label}", f"{label}:"]

    def _branch(self, condition: Value, taken: str, other: str, following: str) -> None:
        self._body += [f"br {condition}, label %{taken}, label %{other}", f"{following}:"]


class OpenLoop:
    def __init__(self, function: Function, after: str) -> None:
        self._function, self._after = function, after

    def leave_if(self, condition: Value) -> None:
        rest = self._function._label()
        self._function._branch(condition, self._after, rest, rest)
