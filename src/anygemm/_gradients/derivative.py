"""Derives the backward of an epilogue from its trace, as another epilogue.

The backward takes `(z, *args, *cotangents)`, and each of its results is a term of one owner's gradient.
Of the reductions it knows only sums: `reductions` does the others. Complex cotangents are multiplied by the
derivative itself, as in JAX, and not by its conjugate.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._core.columns import Columns
from .._core.reducers import REDUCTIONS, reduction_of
from .._core.trace import Trace, Traced, record, replay, trace
from .shapes import Shape, padded

_CONSTANT_OPS = ("const", "index", "lt", "le", "eq", "not", "and", "or")
_BOUNDED_OPS = ("sigmoid", "tanh", "erf", "sin", "cos", *_CONSTANT_OPS)
_GAUSSIAN_VANISHES = 40.0  # exp(-x * x / 2) is 0 from here on, even in float64


class Backward(NamedTuple):
    trace: Trace  # returns a tuple, which is empty if every gradient is zero
    owners: tuple[int, ...]  # for each result: 0 for z, then the arguments, then the addends
    reads: frozenset[int]  # the inputs of `trace` whose values matter


def backward(
    recorded: Trace,
    shapes: Sequence[Shape],
    wanted: Sequence[bool],
    given: Sequence[bool],
    addends: Sequence[Shape] = (),
) -> Backward:
    """The epilogue that computes gradients, each already summed over the axes that its owner broadcasts.

    Args:
        shapes: of z and of each argument, with () for a number.
        wanted: whether z and each argument need a gradient.
        given: for each result, whether it has a cotangent. Only those are inputs of the backward.
        addends: the shapes of terms of z, such as a bias, whose gradients are wanted too.
    """
    rank = len(shapes[0])
    full = [padded(shape, rank) for shape in (*shapes, *addends)]
    leading = tuple(tuple(i for i in range(rank - 1) if shape[i] != full[0][i]) for shape in full)
    widths = tuple(shape[-1] if shape else 1 for shape in full)
    count, owners = len(wanted), list[int]()
    added, columns = range(count, len(widths)), _columns(recorded, widths[:count])

    def gradients(*inputs: Traced) -> list[Traced]:
        supplied = iter(inputs[count:])
        sweep = _Sweep(columns, inputs[:count], (wanted[0] or bool(added), *wanted[1:]))
        terms = sweep.run([next(supplied) if present else None for present in given])
        results = []
        for owner in (*(i for i in range(count) if wanted[i]), *added):
            for width, value in terms[owner if owner < count else 0].items():
                term, term_width = _padded_column(value, widths[0]) if width == 1 else (value, width)
                axes = leading[owner] + (rank - 1,) * (term_width != widths[owner])
                results.append(record("sum", term, attribute=axes) if axes else term)
                owners.append(owner)
        return results or [inputs[0]]

    derived = trace(gradients, count - 1 + sum(given))
    derived = derived._replace(results=derived.results[: len(owners)])
    return Backward(derived, tuple(owners), _inputs_read(derived))


def _padded_column(value: Traced, product_width: int) -> tuple[Traced, int]:
    """A result of one column that does not read z would be stretched to z's width, so pad it with zeros."""
    width = 1
    while width < product_width:
        value, width = record("join", value, 0.0, attribute=False), 2 * width
    return value, width


def pullback(recorded: Trace, inputs: Sequence[Traced], cotangent: Traced | float) -> list[Traced]:
    """Inside an epilogue: the gradient of each input of an elementwise trace that has one result."""
    sweep = _Sweep(_columns(recorded, [1] * len(inputs)), inputs, [True] * len(inputs))
    gradients = [terms.get(1, 0.0) for terms in sweep.run([cotangent])]
    return [x if isinstance(x, Traced) else record("add", x, 0.0) for x in gradients]


@functools.lru_cache(maxsize=1024)
def values_needed(recorded: Trace) -> frozenset[int]:
    """The inputs that a backward may read, known before the shapes are: all, unless the trace is linear."""
    instructions = recorded.instructions
    is_linear = all(
        op in ("input", "const", "add", "sub", "neg", "sum", "split", "join")
        or (op == "mul" and any(instructions[index][0] == "const" for index in operands))
        for op, operands, _ in instructions
    )
    return frozenset(() if is_linear else (index for op, _, index in instructions if op == "input"))


@functools.lru_cache(maxsize=1024)
def with_sum(recorded: Trace) -> Trace:
    """The trace, also returning the sum `z` that it was given."""
    return Trace(recorded.instructions, (*recorded.results, 0), True)


def reduced_axes(recorded: Trace, position: int, rank: int) -> tuple[int, ...]:
    """The axes that a result drops, in increasing order, where z has this rank."""
    op, _, attribute = recorded.instructions[recorded.results[position]]
    if op not in REDUCTIONS:
        return ()
    _, axes = reduction_of(op, attribute)
    return tuple(range(rank) if axes is None else sorted(axis % rank for axis in axes))


def result_shapes(recorded: Trace, shapes: Sequence[Shape]) -> list[Shape]:
    """The shape of each result before any reduction, from those of z and the arguments."""
    widths = _columns(recorded, [shape[-1] if shape else 1 for shape in shapes]).result_widths
    return [(*shapes[0][:-1], width) if shapes[0] or width != 1 else () for width in widths]


def _columns(recorded: Trace, widths: Sequence[int]) -> Columns:
    return Columns(recorded, ["the product", *(f"args[{i}]" for i in range(len(widths) - 1))], widths)


def _inputs_read(recorded: Trace) -> frozenset[int]:
    live = set(recorded.results)
    for index in reversed(range(len(recorded.instructions))):
        if index in live:
            live.update(recorded.instructions[index][1])
    return frozenset(recorded.instructions[i][2] for i in live if recorded.instructions[i][0] == "input")


class _Cotangent(NamedTuple):
    value: Any
    scaled: bool = False  # by something other than a constant, so it may be a limit: 0 or infinity


class _Sweep:
    """One reverse pass. A value one column wide collects a cotangent for each width that it meets."""

    def __init__(self, columns: Columns, inputs: Sequence[Traced], wanted: Sequence[bool]) -> None:
        self.columns, self.recorded, self.count = columns, columns.trace, len(inputs)
        instructions = self.recorded.instructions
        every_value = Trace(instructions, tuple(range(len(instructions))), True)
        self.values: Sequence[Traced] = replay(every_value, inputs)
        self.active: list[bool] = []
        for op, operands, attribute in instructions:
            follows = op not in _CONSTANT_OPS and any(self.active[i] for i in operands[op == "where" :])
            self.active.append(wanted[attribute] if op == "input" else follows)
        self.cotangents: list[dict[int, _Cotangent]] = [{} for _ in self.values]
        self.halves: dict[tuple[int, bool], list[_Cotangent | None]] = {}

    def run(self, seeds: Sequence[Traced | float | None]) -> list[dict[int, Traced]]:
        """For each input, the terms of its gradient by their width."""
        for index, width, seed in zip(self.recorded.results, self.columns.result_widths, seeds, strict=True):
            if seed is not None:
                self._add(index, width, _Cotangent(seed))
        for index in reversed(range(len(self.values))):
            self._join_halves(index)
            op = self.recorded.instructions[index][0]
            if index == 0 or op in ("split", "join"):
                self._fold(index)
            for width, cotangent in self.cotangents[index].items():
                self._propagate(index, width, cotangent)
        return [{width: x.value for width, x in terms.items()} for terms in self.cotangents[: self.count]]

    def _add(self, index: int, width: int, term: _Cotangent) -> None:
        if self.active[index]:
            self.cotangents[index][width] = _sum(self.cotangents[index].get(width), term)

    def _join_halves(self, index: int) -> None:
        for interleaved in (False, True):
            if pair := self.halves.pop((index, interleaved), None):
                joined = record("join", *(x.value if x else 0.0 for x in pair), attribute=interleaved)
                self._add(index, self.columns.widths[index], _Cotangent(joined, True))

    def _fold(self, index: int) -> None:
        """Sum the wider cotangents of a single column that a split or a narrow product made."""
        own = self.columns.widths[index]
        for width in [width for width in self.cotangents[index] if width != own]:
            if width & (width - 1):
                raise ValueError(f"no gradient is derived for a split whose half meets {width} columns")
            value = self.cotangents[index].pop(width).value
            for _ in range(width.bit_length() - 1):
                value = record("add", *(record("split", value, attribute=(half, False)) for half in (0, 1)))
            self._add(index, own, _Cotangent(value, True))

    def _propagate(self, index: int, width: int, cotangent: _Cotangent) -> None:
        op, operands, attribute = self.recorded.instructions[index]
        if op == "split":
            half, interleaved = attribute
            pair = self.halves.setdefault((operands[0], interleaved), [None, None])
            pair[half] = _sum(pair[half], cotangent)
        elif op == "join":
            for half, source in enumerate(operands):
                value = record("split", cotangent.value, attribute=(half, attribute))
                self._add(source, width // 2, cotangent._replace(value=value))
        elif op != "input":
            for source, term in self._chain_rule(index, cotangent):
                self._add(source, width, term)

    def _chain_rule(self, index: int, g: _Cotangent) -> Iterator[tuple[int, _Cotangent]]:
        op, operands, _ = self.recorded.instructions[index]
        first, last = operands[0], operands[-1]
        x, y, result = self.values[first], self.values[last], self.values[index]
        if op in ("add", "sum"):
            yield from ((source, g) for source in operands)
        elif op in ("sub", "neg"):
            yield from ((source, g) for source in operands[:-1])
            yield last, g._replace(value=record("neg", g.value))
        elif op == "mul":
            yield first, self._times_value(g, last)
            yield last, self._times_value(g, first)
        elif op == "div":
            over_y = self._times(g, 1.0 / y, may_be_infinite=True, may_vanish=True)
            yield first, over_y
            yield last, self._times(over_y, -result, may_be_infinite=True)
        elif op in ("where", "maximum", "minimum"):
            # A tie goes to the second operand, so that relu has a slope of 0 at 0.
            condition = x if op == "where" else x <= y if op == "maximum" else y <= x
            chosen, other = (operands[1], last) if op == "where" else (last, first)
            yield chosen, _Cotangent(record("where", condition, g.value, 0.0), True)
            yield other, _Cotangent(record("where", condition, 0.0, g.value), True)
        else:
            grows = op in ("exp", "log", "sqrt")
            flattens = op not in ("sin", "cos")  # whose slopes pass through zero, which is no limit
            yield first, self._times(g, _slope(op, x, result), may_be_infinite=grows, may_vanish=flattens)

    def _times_value(self, g: _Cotangent, index: int) -> _Cotangent:
        op = self.recorded.instructions[index][0]
        product = self._times(g, self.values[index], may_be_infinite=op not in _BOUNDED_OPS)
        return product._replace(scaled=g.scaled) if op == "const" else product

    def _times(
        self, g: _Cotangent, factor: Traced, may_be_infinite: bool, may_vanish: bool = False
    ) -> _Cotangent:
        """A zero from a closed gate or an untaken branch stays zero beside an infinity, as the limit does."""
        product = factor if type(g.value) is float and g.value == 1.0 else record("mul", g.value, factor)
        if g.scaled:
            for zero in [g.value] * may_be_infinite + [factor] * may_vanish:
                product = record("where", record("eq", zero, 0.0), 0.0, product)
        return _Cotangent(product, True)


def _sum(known: _Cotangent | None, term: _Cotangent) -> _Cotangent:
    if known is None:
        return term
    return _Cotangent(record("add", known.value, term.value), known.scaled or term.scaled)


def normal_cdf(x: Traced) -> Traced:
    return record("erf", x * math.sqrt(0.5)) * 0.5 + 0.5


def _slope(op: str, x: Traced, result: Traced) -> Traced:
    match op:
        case "abs":
            return record("where", x > 0, 1.0, record("where", x < 0, -1.0, x))
        case "exp":
            return result
        case "log":
            return 1.0 / x
        case "sqrt":
            return 0.5 / result
        case "sin":
            return record("cos", x)
        case "cos":
            return -record("sin", x)
        case "tanh":
            return 1.0 - result * result
        case "sigmoid":
            return result * (1.0 - result)
        case "erf":
            return record("exp", -(x * x)) * (2 / math.sqrt(math.pi))
        case "gelu":
            near = record("minimum", record("maximum", x, -_GAUSSIAN_VANISHES), _GAUSSIAN_VANISHES)
            density = record("exp", x * x * -0.5 - 0.5 * math.log(2 * math.pi))
            return near * density + normal_cdf(x)
    raise NotImplementedError(f"the operation {op} has no derivative")
