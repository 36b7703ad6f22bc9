"""Records what an epilogue does, by calling it on stand-in values.

A trace knows no types or shapes, and equal functions give equal traces, so it is what caches key on.
"""

from __future__ import annotations

import builtins
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from . import limits
from .limits import MAX_OPERATIONS

Instruction = tuple[str, tuple[int, ...], Any]  # operation, earlier instructions, attribute
Tape = list[Instruction]

_running = threading.local()  # holds the tape, for operations whose operands are all constants


class Trace(NamedTuple):
    """Instruction 0 is the product, and the other inputs follow it."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    several: bool  # whether the function returned a tuple

    @property
    def moves_columns(self) -> bool:
        return any(op in ("split", "join") for op, _, _ in self.instructions)

    @property
    def reads_indices(self) -> bool:
        return any(op == "index" for op, _, _ in self.instructions)


IDENTITY = Trace((("input", (), 0),), (0,), False)


def _operator(op: str, swapped: bool = False) -> Callable[[Traced, Any], Traced]:
    if swapped:
        return lambda self, other: record(op, other, self)
    return lambda self, other: record(op, self, other)


class Traced:
    """One element of the product, of an argument, or of something computed from them."""

    __slots__ = ("index", "tape")
    __array_ufunc__ = None  # makes `array * value` reach __rmul__, and its error message

    def __init__(self, tape: Tape, index: int) -> None:
        self.tape = tape
        self.index = index

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __and__, __rand__ = _operator("and"), _operator("and", swapped=True)
    __or__, __ror__ = _operator("or"), _operator("or", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)

    def __eq__(self, other: object) -> Traced:  # type: ignore[override]
        return record("eq", self, other)

    def __ne__(self, other: object) -> Traced:  # type: ignore[override]
        return ~record("eq", self, other)

    def __neg__(self) -> Traced:
        return record("neg", self)

    def __pos__(self) -> Traced:
        return self

    def __abs__(self) -> Traced:
        return record("abs", self)

    def __invert__(self) -> Traced:
        return record("not", self)

    def __pow__(self, exponent: float) -> Traced:
        if isinstance(exponent, np.generic):
            exponent = exponent.item()
        if not isinstance(exponent, (int, float)) or not abs(exponent) <= sys.float_info.max:
            raise TypeError(
                "** in an epilogue needs a finite constant exponent; write ops.exp(y * ops.log(x))"
            )
        if exponent < 0:
            return 1.0 / self ** float(-exponent)  # as floats, since an integer power would wrap
        whole, fraction = divmod(exponent, 1)
        base = self * 1.0 if isinstance(exponent, float) else self
        factors = []
        if fraction:
            root = record("sqrt", base) if fraction == 0.5 else record("exp", fraction * record("log", base))
            factors.append(root)
        for bit in reversed(f"{int(whole):b}"):
            if bit == "1":
                factors.append(base)
            base = base * base
        if not factors:
            return record("where", True, type(exponent)(1), self)  # 1, and complex if self is
        return functools.reduce(Traced.__mul__, factors)

    def __rpow__(self, base: Any) -> NoReturn:
        raise TypeError("** in an epilogue needs a constant exponent; write ops.exp(y * math.log(base))")

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "an epilogue is traced, not run, so it cannot branch on a value: use ops.where(condition, x, y) "
            "for `if`, & and | for `and` and `or`, and ops.maximum or ops.minimum for max and min"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("a value in an epilogue is not a number yet: use the functions of anygemm.ops on it")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a value in an epilogue is not an array: use the functions of anygemm.ops on it")


class Reduced(Traced):
    """The result of a reduction, which can only be returned."""

    __slots__ = ()


def record(op: str, *operands: Any, attribute: Any = None) -> Traced:
    tape: Tape | None = getattr(_running, "tape", None)
    if tape is None:
        raise TypeError(
            "the functions of anygemm.ops work only in an epilogue: matmul(a, b, epilogue=ops.relu)"
        )
    inputs = [x.index if type(x) is Traced and x.tape is tape else _constant(tape, x) for x in operands]
    index = len(tape)
    if index >= MAX_OPERATIONS:
        raise ValueError(f"epilogue has more than {MAX_OPERATIONS} operations")
    tape.append((op, tuple(inputs), attribute))
    return Traced(tape, index)


def _constant(tape: Tape, number: Any) -> int:
    if isinstance(number, np.generic):
        number = number.item()
    kinds: tuple[Any, ...] = (float, bool, int, complex)
    for kind in kinds:
        if isinstance(number, kind):
            # As text, since 0.0 == -0.0, 1 == 1.0 and NaN != NaN.
            tape.append(("const", (), (kind.__name__, repr(_running.settle(kind(number))))))
            return len(tape) - 1
    if isinstance(number, Reduced):
        raise TypeError(
            "a reduction such as ops.sum can only be returned from an epilogue, not computed with"
        )
    if isinstance(number, Traced):
        raise TypeError("epilogue uses a value that was kept from another call of an epilogue")
    raise TypeError(
        f"epilogue uses a {type(number).__name__}, but it can capture only numbers: pass arrays through "
        "`args`, as in epilogue=lambda z, x: z + x, args=(x,)"
    )


def constant_value(attribute: tuple[str, str]) -> Any:
    kind, text = attribute
    return text == "True" if kind == "bool" else getattr(builtins, kind)(text)


def trace(function: Callable[..., Any], arguments: int, settle: Callable[[Any], Any] = lambda x: x) -> Trace:
    """Call `function` on the product and `arguments` further values. Its constants pass through `settle`."""
    tape: Tape = [("input", (), index) for index in range(1 + arguments)]
    outer = getattr(_running, "tape", None), getattr(_running, "settle", None)
    _running.tape, _running.settle = tape, settle
    try:
        returned = function(*[Traced(tape, index) for index in range(1 + arguments)])
    finally:
        _running.tape, _running.settle = outer
    several = isinstance(returned, (tuple, list))
    results = []
    for value in returned if several else (returned,):
        if not isinstance(value, Traced) or value.tape is not tape:
            raise TypeError(
                f"epilogue must return values computed from its arguments, not {type(value).__name__}"
            )
        results.append(value.index)
    if not results:
        raise ValueError("epilogue returned an empty tuple")
    limits.check(len(results), limits.MAX_RESULTS, "results")
    return Trace(tuple(tape), tuple(results), several)


def replay(recorded: Trace, inputs: Sequence[Any]) -> Any:
    """Record a trace again, on other inputs, inside the trace that is running."""
    values: list[Any] = []
    for op, operands, attribute in recorded.instructions:
        if op == "input":
            values.append(inputs[attribute])
        else:
            values.append(record(op, *(values[index] for index in operands), attribute=attribute))
    results = tuple(values[index] for index in recorded.results)
    return results if recorded.several else results[0]


class Epilogue:
    """A function that is traced once for each number of arguments. Other epilogues can call it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"epilogue must be a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: dict[int, Trace] = {}

    def __call__(self, *operands: Any, **options: Any) -> Any:
        return self._function(*operands, **options)

    def __repr__(self) -> str:
        return f"<epilogue {getattr(self, '__name__', self._function)}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Used as a decorator, this wrapper has taken the function's name, and must be found by it.
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Epilogue, (self._function,))
