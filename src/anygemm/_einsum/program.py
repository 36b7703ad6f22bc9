"""Breaks a contraction of any number of operands into steps."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np

from .._core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, product_typing
from .._core.problem import Precision
from . import steps
from .steps import Step, Term
from .subscripts import Shape, Subscripts
from .views import viewable

_MOST_FOR_THE_BEST_ORDER = 5  # operands; NumPy's search for it takes factorial time
_MOST_SHORTCUTS = 8  # tries: one serves one set of strides, in one state of the framework


class Program:
    """Each step takes some arrays of a list, which starts as the operands, and appends its result."""

    def __init__(self, steps: Sequence[tuple[Step, tuple[int, ...]]], shape: Shape) -> None:
        *self._earlier, (self._last, self._taken_last) = steps
        self.shape = shape
        self._shortcuts_left = _MOST_SHORTCUTS

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        arrays: list[Any] = list(operands)
        for step, taken in self._earlier:
            arrays.append(viewable(step([arrays[at] for at in taken], None), "a partial result"))
            for at in taken:
                arrays[at] = None  # frees a partial result
        return self._last([arrays[at] for at in self._taken_last], out)

    def remember(self, tag: str, operands: Sequence[Any]) -> None:
        """Give a contraction of one step a native shortcut. It must just have run, with no `out`."""
        if self._shortcuts_left > 0 and not self._earlier and isinstance(self._last, steps.Direct):
            self._shortcuts_left -= 1
            self._last.remember(tag, operands)


class _Value(NamedTuple):
    position: int
    term: Term
    dtype: DType


def program_of(
    subscripts: Subscripts,
    shapes: Sequence[Shape],
    types: Sequence[DType],
    out_dtype: str | None,
    precision: Precision,
) -> Program:
    builder = _Builder(subscripts, precision)
    operands = enumerate(zip(subscripts.operands, shapes, types, strict=True))
    values = [_Value(position, Term(indices, shape), dtype) for position, (indices, shape, dtype) in operands]
    result = builder.term(subscripts.result)
    if len(values) == 1:
        builder.single(values[0], result, out_dtype)
        return Program(builder.steps, result.shape)

    values = [builder.without_broadcasts(value) for value in values]
    kept = [builder.needed(value.term.indices, [x for x in values if x is not value]) for value in values]
    has_sums = any(set(value.term.indices) - set(own) for value, own in zip(values, kept, strict=True))
    if len(set(types)) > 1 and (has_sums or len(values) > 2):  # or a step might compute in a narrower type
        common = reduce(_result_type, sorted(set(types), key=lambda dtype: (-dtype.size, dtype.name)))
        values = [builder.converted(value, common) for value in values]
    sums_dtype = None
    if has_sums and len(values) == 2 and (dtype := values[0].dtype) in (FLOAT16, BFLOAT16):
        # As in `matmul`, only the result is rounded. A sum over one operand alone could overflow float16.
        sums_dtype, out_dtype = FLOAT32.name, out_dtype or dtype.name
    for at, own in enumerate(kept):
        if set(values[at].term.indices) - set(own):
            values[at] = builder.single(values[at], builder.term(own), sums_dtype)

    for group in _order([value.term for value in values], subscripts.result):
        first, *rest = sorted((values[at] for at in group), key=lambda value: builder.origins[value.position])
        values = [value for at, value in enumerate(values) if at not in group]
        while rest:
            second = rest.pop(0)
            if values or rest:
                first = builder.product(
                    first, second, builder.between(first.term, second.term, values + rest)
                )
            else:
                builder.product(first, second, result, out_dtype, is_last=True)
        values.append(first)
    return Program(builder.steps, result.shape)


class _Builder:
    def __init__(self, subscripts: Subscripts, precision: Precision) -> None:
        self.subscripts, self.precision = subscripts, precision
        self.steps: list[tuple[Step, tuple[int, ...]]] = []
        # The first operand in each array. It stays the first factor, whose framework makes the result.
        self.origins = list(range(len(subscripts.operands)))

    def term(self, indices: str) -> Term:
        return Term(indices, tuple(self.subscripts.sizes[index] for index in indices))

    def needed(self, indices: str, others: Sequence[_Value]) -> str:
        later = self.subscripts.result + "".join(value.term.indices for value in others)
        return "".join(index for index in dict.fromkeys(indices) if index in later)

    def between(self, a: Term, b: Term, others: Sequence[_Value]) -> Term:
        """A partial result, in the order that `matmul` would give it."""
        indices = self.needed(a.indices + b.indices, others)
        return self.term("".join(sorted(indices, key=lambda x: not (x in a.indices and x in b.indices))))

    def without_broadcasts(self, value: _Value) -> _Value:
        """Drop the axes of size 1 whose index is longer in another operand."""
        axes = zip(*value.term, strict=True)
        own = {index: size for index, size in axes if size == self.subscripts.sizes[index]}
        if own.keys() == set(value.term.indices):
            return value
        term = self.term("".join(own))
        align = value.term.aligned(term.indices)
        return self._add(lambda arrays, out: align(arrays[0]), [value], term, value.dtype)

    def converted(self, value: _Value, dtype: DType) -> _Value:
        if value.dtype is dtype:
            return value
        term = self.term("".join(dict.fromkeys(value.term.indices)))
        return self._add(steps.single(value.term, term, dtype.name), [value], term, dtype)

    def single(self, value: _Value, result: Term, out_dtype: str | None = None) -> _Value:
        is_summed = set(value.term.indices) != set(result.indices)
        dtype = _result_type(value.dtype, value.dtype) if is_summed else value.dtype
        return self._add(steps.single(value.term, result, out_dtype or dtype.name), [value], result, dtype)

    def product(
        self, a: _Value, b: _Value, result: Term, out_dtype: str | None = None, is_last: bool = False
    ) -> _Value:
        dtype = _result_type(a.dtype, b.dtype)
        if not is_last and product_typing(a.dtype, b.dtype).result is None:
            out_dtype = dtype.name
        return self._add(
            steps.product(a.term, b.term, result, out_dtype, self.precision), [a, b], result, dtype
        )

    def _add(self, step: Step, taken: Sequence[_Value], term: Term, dtype: DType) -> _Value:
        self.steps.append((step, tuple(value.position for value in taken)))
        self.origins.append(self.origins[taken[0].position])
        return _Value(len(self.origins) - 1, term, dtype)


def _result_type(a: DType, b: DType) -> DType:
    typing = product_typing(a, b)
    return typing.result or typing.accumulator


def _order(terms: Sequence[Term], result: str) -> list[tuple[int, ...]]:
    """The order from `numpy.einsum_path`: each group is taken off a list, and its result is appended."""
    letters = dict(zip(dict.fromkeys("".join(term.indices for term in terms)), ascii_letters, strict=False))
    if len(terms) == 2 or any(index not in letters for term in terms for index in term.indices):
        return [tuple(range(len(terms)))]
    text = f"{','.join(term.indices for term in terms)}->{result}".translate(str.maketrans(letters))
    stand_ins = [np.broadcast_to(False, [max(_likely(size), 1) for size in term.shape]) for term in terms]
    search = "optimal" if len(terms) <= _MOST_FOR_THE_BEST_ORDER else "greedy"
    # By default it would rather multiply all at once than make a partial result larger than the operands.
    path, _ = np.einsum_path(text, *stand_ins, optimize=(search, 2**62))
    return [tuple(group) for group in path[1:]]


def _likely(size: Any) -> int:
    """A size as an integer. For a compiler's symbol it is the hint, which ties no graph to that size."""
    return size if type(size) is int else getattr(getattr(size, "node", None), "hint", None) or 64
