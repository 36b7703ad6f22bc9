"""Gives each operation of an epilogue its type, and spells complex arithmetic in real nodes."""

from __future__ import annotations

import operator
from typing import NamedTuple

from . import graph
from .dtypes import BOOL, INT64, DType, Kind, Typing, working_integer
from .graph import GraphBuilder, Node

_KIND_ORDER = ("bool", "int", "float")
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}  # as in NumPy
_ORDERINGS = (*graph.COMPARISONS, "maximum", "minimum")


class Real(NamedTuple):
    """A node's position; or a leaf or constant that takes its type from the value that it meets."""

    kind: Kind
    node: int | None = None
    leaf: Node | None = None
    constant: float | None = None


class Complex(NamedTuple):
    real: Real
    imag: Real


Scalar = Real | Complex
ZERO = Real("float", constant=0.0)


def literal(number: complex) -> Scalar:
    if isinstance(number, complex):
        return Complex(Real("float", constant=number.real), Real("float", constant=number.imag))
    kind: Kind = "bool" if isinstance(number, bool) else "int" if isinstance(number, int) else "float"
    return Real(kind, constant=number)


def as_complex(x: Scalar) -> Complex:
    return x if isinstance(x, Complex) else Complex(x, ZERO)


def _is_number(x: Real) -> bool:
    """Whether it is an integer that arrives with each call, in 64 bits."""
    return x.kind == "int" and x.leaf is not None and x.leaf.op == "number"


class Algebra:
    def __init__(self, typing: Typing) -> None:
        self.builder, self.typing = GraphBuilder(), typing
        accumulator = typing.accumulator
        self.sums_floats = accumulator.kind in ("float", "complex")
        integer = working_integer(accumulator)
        self.types: dict[Kind, DType] = {"bool": BOOL, "int": integer, "float": typing.floating}

    def node(self, x: Real, kind: Kind | None = None) -> int:
        """The position of `x` converted to the working type of `kind`."""
        dtype = self.types[kind or x.kind]
        if x.constant is not None:
            return self.builder.add(graph.constant(x.constant, dtype))
        if x.leaf is not None and x.leaf.op == "operand":
            return self.builder.add(x.leaf._replace(dtype=dtype))
        position = x.node if x.leaf is None else self.builder.add(x.leaf)
        assert position is not None
        own = self.builder.nodes[position].dtype
        if own is dtype:
            return position
        if dtype is BOOL:
            zero = self.builder.add(graph.constant(0, own))
            return self.builder.apply("not", self.builder.apply("eq", position, zero))
        return self.builder.add(Node("cast", dtype, (position,)))

    def apply(self, op: str, *operands: Scalar) -> Scalar:
        reals = [x for x in operands if isinstance(x, Real)]
        return self.real(op, *reals) if len(reals) == len(operands) else self._complex(op, *operands)

    def real(self, op: str, *operands: Real) -> Real:
        condition = [self.node(operands[0], "bool")] if op == "where" else []
        values = operands[len(condition) :]
        kind = max((x.kind for x in values), key=_KIND_ORDER.index)
        if op in graph.LOGICAL and kind != "bool":
            raise TypeError("& | and ~ in an epilogue work on comparisons and bool arrays, not on numbers")
        if kind == "bool" and op != "where" and op not in graph.LOGICAL:
            op, kind = (_ON_BOOLS[op], kind) if op in _ON_BOOLS else (op, "int")
        # Beside float sums, integer arithmetic is only worth its cost where an integer array takes part.
        no_integer_array = all(x.kind == "bool" or x.constant is not None for x in values)
        if op in graph.FLOAT_ONLY or (kind == "int" and self.sums_floats and no_integer_array):
            kind = "float"
        if kind == "int" and op in _ORDERINGS and (known := self._beyond_range(op, *values)):
            return known
        if kind == "int" and op in _ORDERINGS and self.types["int"].size < 8 and any(map(_is_number, values)):
            return self._ordered_with_a_number(op, *values)
        position = self.builder.apply(op, *condition, *(self.node(x, kind) for x in values))
        return Real("bool" if op in graph.COMPARISONS else kind, position)

    def promoted(self, x: Scalar, like: Scalar) -> Scalar:
        """`x` as the kind of number that `like` is, which is no narrower."""
        if isinstance(like, Complex):
            return x if isinstance(x, Complex) else Complex(Real("float", self.node(x, "float")), ZERO)
        assert isinstance(x, Real)
        return x if x.kind == like.kind and x.constant is None else Real(like.kind, self.node(x, like.kind))

    def _beyond_range(self, op: str, x: Real, y: Real) -> Real | None:
        """The outcome of ordering against a constant that the integer type would wrap, if there is one."""
        low, high = self.types["int"].limits
        first, second = (low if value.constant is None else value.constant for value in (x, y))
        if low <= first <= high and low <= second <= high:
            return None
        if op in graph.COMPARISONS:
            return Real("bool", constant=getattr(operator, op)(first, second))
        chosen = x if (first > second) == (op == "maximum") else y
        return Real("int", self.node(chosen, "int"))

    def _ordered_with_a_number(self, op: str, x: Real, y: Real) -> Real:
        """As `_beyond_range`, but only the call knows whether the number would wrap."""
        add, apply, dtype = self.builder.add, self.builder.apply, self.types["int"]
        # An operand is its value held to the range, and an excess: 0 within the range, else the distance.
        held, excesses = [], []
        for value in (x, y):
            position, excess = self.node(value, "int"), add(graph.constant(0, INT64))
            if value.leaf is not None and _is_number(value):
                number = add(value.leaf)
                for limit, is_low in zip(dtype.limits, (True, False), strict=True):
                    wide = add(graph.constant(limit, INT64))
                    is_beyond = apply("lt", number, wide) if is_low else apply("lt", wide, number)
                    position = apply("where", is_beyond, add(graph.constant(limit, dtype)), position)
                    excess = apply("where", is_beyond, apply("sub", number, wide), excess)
            held.append(position)
            excesses.append(excess)
        if op not in graph.COMPARISONS:
            return Real("int", apply(op, *held))
        is_tied = apply("eq", *excesses)
        by_excess = apply("and", apply("not", is_tied), apply(op, *excesses))
        return Real("bool", apply("or", apply("and", is_tied, apply(op, *held)), by_excess))

    def _complex(self, op: str, *operands: Scalar) -> Scalar:
        real = self.real
        first, last = operands[0], operands[-1]
        (a, b), (c, d) = as_complex(first), as_complex(last)
        if op == "where" and isinstance(first, Real):
            a, b = as_complex(operands[1])
            return Complex(real(op, first, a, c), real(op, first, b, d))
        if op in ("mul", "div") and isinstance(last, Real):
            return Complex(real(op, a, last), real(op, b, last))
        if op == "mul" and isinstance(first, Real):
            return Complex(real(op, first, c), real(op, first, d))
        if op in ("add", "sub"):
            return Complex(real(op, a, c), real(op, b, d))
        if op == "neg":
            return Complex(real(op, a), real(op, b))
        if op == "eq":
            return real("and", real(op, a, c), real(op, b, d))
        if op == "mul":
            return Complex(
                real("sub", real(op, a, c), real(op, b, d)), real("add", real(op, a, d), real(op, b, c))
            )
        if op == "abs":
            scale, _, squared = self._normalised(Complex(a, b))
            return real("mul", scale, real("sqrt", squared))
        if op == "div":
            scale, (c, d), squared = self._normalised(Complex(c, d))
            numerator = self.apply("mul", first, Complex(c, real("neg", d)))
            return self.apply(op, self.apply(op, numerator, squared), scale)
        raise TypeError(f"{op} is not defined for the complex values of this epilogue")

    def _normalised(self, x: Complex) -> tuple[Real, Complex, Real]:
        """A scale, x / scale, and its squared magnitude, which neither overflows nor underflows."""
        real = self.real
        scale = real("maximum", real("abs", x.real), real("abs", x.imag))
        finite = real("and", real("lt", ZERO, scale), real("lt", scale, Real("float", constant=float("inf"))))
        scale = real("where", finite, scale, Real("float", constant=1.0))
        a, b = real("div", x.real, scale), real("div", x.imag, scale)
        return scale, Complex(a, b), real("add", real("mul", a, a), real("mul", b, b))
