"""Splits a long K into pieces, so that a small output has work for many threads.

The pieces depend on the shape alone, and their sums are added in order, so bits do not depend on threads.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from ..._core.graph import passthrough
from ..._core.problem import Output, Problem
from ..._core.protocols import Schedule, Step
from ..._core.sizes import round_up
from ..._core.view import View

_MAX_ELEMENTS = 1 << 14  # of the output; a larger one divides among threads by itself
_MIN_PIECE = 4096
_MIN_MULTIPLIES = 1 << 17  # in a piece
_MAX_PIECES = 64


def piece_length(problem: Problem) -> int:
    """Along K; 0 where splitting does not apply."""
    product, elements = problem.product, prod(problem.shape)
    assert product
    if problem.invariant or product.panels or product.accumulator.kind == "bool" or elements > _MAX_ELEMENTS:
        return 0
    if prod(problem.batch) >= _MAX_PIECES // 4:
        return 0
    length = round_up(max(_MIN_PIECE, _MIN_MULTIPLIES // elements, product.k // _MAX_PIECES), 256)
    return length if product.k >= max(4 * length, 32 * max(problem.m, problem.n)) else 0


def build(problem: Problem, schedule: Schedule, step_for: Callable[[Problem], Step]) -> None:
    """`step_for` gives the kernel of a product that is not split further."""
    length = piece_length(problem)
    bare, finish = problem, None
    if problem.reduces or not problem.graph.is_identity:
        bare, finish = schedule.unfuse(problem, "K is split among threads")
    product = bare.product
    assert product
    whole, rest = divmod(product.k, length)
    pieces, real = whole + bool(rest), product.accumulator.real
    partials = [schedule.scratch(real, (pieces, *problem.shape)) for _ in bare.outputs]

    def cut(view: View, axis: int, first: int, count: int, size: int) -> View:
        one = view.sliced(axis, first * length, size)
        return one.with_axes([(count, length * view.strides[axis]), *one.axes])

    for first, count, size in [(0, whole, length), (whole, 1, rest)][: 1 + bool(rest)]:
        a = cut(product.a, -1, first, count, size)
        b = tuple(cut(part, -2, first, count, size) for part in product.b)
        outputs = tuple(Output(partial.sliced(0, first, count)) for partial in partials)
        batch = bare._replace(shape=(count, *problem.shape), outputs=outputs)
        schedule.emit(step_for(batch._replace(product=product._replace(a=a, b=b))))
    for partial, total in zip(partials, bare.outputs, strict=True):
        graph, summed = passthrough("operand", [real]), Output(total.view.broadcast(partial.shape), "sum")
        schedule.solve(Problem(problem.device, partial.shape, None, graph, (partial,), (summed,)))
    if finish:
        schedule.solve(finish)
