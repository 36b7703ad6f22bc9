"""A contraction as a list of axes, whose strides tell whether each counts rows, columns or terms."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Literal, NamedTuple

from ...._core import dtypes
from ...._core.axes import Axis, in_memory_order, merged
from ...._core.permutations import are_components
from ...._core.problem import Factor, Output, Problem, Product, product_of
from ...._core.view import View
from .. import maps

A, B, OUT = ARRAYS = range(3)
Role = Literal["batch", "m", "n", "k"]


class Contraction(NamedTuple):
    """Two factors and a result over common axes. The result's contiguous axis is never one of the rows."""

    problem: Problem
    arrays: tuple[View, ...]  # as the problem has them
    axes: tuple[Axis, ...]

    def bytes_of(self, array: int) -> int:
        return self.arrays[array].stored_bytes

    def inner_axis(self, array: int) -> Axis | None:
        own = [axis for axis in self.axes if axis.strides[array]]
        return in_memory_order(own, array)[-1] if own else None

    def size_of(self, role: Role) -> int:
        return prod(axis.size for axis in self.axes if role_of(axis) == role)


class Arrangement(NamedTuple):
    before: list[Problem]
    product: Problem
    after: list[Problem]


def role_of(axis: Axis) -> Role:
    of_a, of_b, of_result = axis.strides
    return "k" if not of_result else "m" if not of_b else "n" if not of_a else "batch"


def contraction_of(problem: Problem) -> Contraction | None:
    """A problem of 1 by 1 matrices as a Contraction, or None if its epilogue reads arrays or reduces."""
    product = product_of(problem)
    if problem.operands or problem.reduces or problem.groups or problem.invariant or len(product.b) > 1:
        return None
    outputs = [output.view for output in problem.outputs]
    result = outputs[0]
    if len(outputs) == 2 and are_components(outputs) and result.dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        result = result._replace(dtype=dtypes.BY_NAME[f"complex{2 * result.dtype.bits}"])
    if result.components != outputs or any(x.encoding or x.graph for x in product.factors):
        return None
    strides = product.a.strides, product.b[0].strides, result.strides[:-2] + (0,) * (len(product.summed) + 2)
    axes = [
        Axis(size, tuple(each)) for size, *each in zip(product.a.shape, *strides, strict=True) if size > 1
    ]
    for array in (OUT, A):
        axes = merged(in_memory_order(axes, array))
    found = Contraction(problem, (product.a, product.b[0], result), tuple(axes))
    if (inner := found.inner_axis(OUT)) and role_of(inner) == "m":
        swapped = (Axis(size, (of_b, of_a, of_result)) for size, (of_a, of_b, of_result) in axes)
        return Contraction(problem, (product.b[0], product.a, result), tuple(swapped))
    return found


def view_of(address: View, axes: Sequence[Axis], array: int) -> View:
    return address.with_axes([(axis.size, axis.strides[array]) for axis in axes])


def product_like(like: Problem, a: View, b: View, result: View) -> Problem:
    summed = a.shape[len(result.shape) - 2 : -2]
    product = Product((Factor(a), Factor(b)), product_of(like).accumulator, summed)
    return like._replace(shape=result.shape, product=product, outputs=tuple(map(Output, result.components)))


def copy_of(like: Problem, source: View, target: View) -> Problem:
    """The map that copies one view to another, without repeating it along broadcast axes."""
    stored = (x._replace(shape=x.stored_shape).broadcast((1, 1, *x.stored_shape)) for x in (source, target))
    return maps.copy(like.device, *stored)
