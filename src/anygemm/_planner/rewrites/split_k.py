"""Cuts a long K into stretches, whose sums are computed apart and then added in a fixed order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from ..._core.graph import GraphBuilder
from ..._core.problem import Axes, Problem, product_of
from ..._core.protocols import Schedule, SplitK
from ..._core.view import View
from . import reduce


def run(schedule: Schedule, problem: Problem, split: SplitK, multiply: Callable[[Problem], None]) -> None:
    product = product_of(problem)
    shape = (split.stretches, *problem.shape)
    rooms = [schedule.scratch(product.accumulator, shape, split.row_alignment) for _ in product.b]
    sums = [component for room in rooms for component in room.components]
    for first, stretches in _stretches(problem, split):
        multiply(stretches.storing_sums([view.sliced(0, first, stretches.shape[0]) for view in sums]))
    if split.total == "reduction":
        schedule.solve(reduce.second_pass(problem, sums[: len(problem.outputs)], problem.outputs))
    elif split.total == "epilogue":
        schedule.solve(_adding_in_the_epilogue(problem, sums))
    else:
        schedule.emit(split.total(problem, rooms))


def _stretches(problem: Problem, split: SplitK) -> Iterator[tuple[int, Problem]]:
    """Batches of products along a new first axis, each with the number of its first stretch."""
    length, k = split.length, problem.factors[0].view.shape[-1]
    if not length:
        yield 0, problem.with_leading_axis(split.stretches)
        return

    def cut(first: int, count: int, terms: int, view: View, axes: Axes) -> View:
        if axes.k is None:
            return view.broadcast((count, *view.shape))
        one = view.sliced(axes.k, first * length, terms)
        return one.with_axes([(count, length * view.strides[axes.k]), *one.axes])

    whole, rest = divmod(k, length)
    yield 0, problem.map_views(functools.partial(cut, 0, whole, length))
    if rest:
        yield whole, problem.map_views(functools.partial(cut, whole, 1, rest))


def _adding_in_the_epilogue(problem: Problem, sums: Sequence[View]) -> Problem:
    """The epilogue as a map, with each accumulator spelled as the sum of one operand for each stretch."""
    count, builder, moved = sums[0].shape[0], GraphBuilder(), list[int]()
    for node in problem.graph.nodes:
        if node.op == "acc":
            start = len(problem.operands) + node.value * count
            terms = [builder.add(node._replace(op="operand", value=start + i)) for i in range(count)]
            moved.append(functools.reduce(functools.partial(builder.apply, "add"), terms))
        else:
            moved.append(builder.add(node._replace(inputs=tuple(moved[source] for source in node.inputs))))
    graph = builder.finish([moved[result] for result in problem.graph.results])
    stretches = (view.at(0, index) for view in sums for index in range(count))
    return problem._replace(product=None, graph=graph, operands=(*problem.operands, *stretches))
