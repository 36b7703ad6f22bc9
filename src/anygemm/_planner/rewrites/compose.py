"""Builds the reducers that maps lack: logsumexp from a maximum and a sum, and a ranking from a merge."""

from __future__ import annotations

from functools import partial

from ..._core.graph import GraphBuilder, Node, passthrough
from ..._core.problem import Output, Problem
from ..._core.protocols import Schedule
from ..._core.reducers import MAX, SUM, with_log_of
from ..._core.view import VECTOR_BYTES, View
from . import maps, rankings, unfuse


def positions(problem: Problem) -> list[int]:
    """The positions of the outputs whose reducers are composed."""
    return [
        index for index, (_, reducer) in enumerate(problem.outputs) if reducer and not reducer.is_primitive
    ]


def stored_bytes(problem: Problem) -> int:
    """The most workspace that holds the values which are reduced. One output uses it at a time."""
    stored = (i for i in positions(problem) if not (_held(problem, i) or _reads_the_sums(problem, i)))
    return unfuse.bytes_for(problem, max((problem.result_types[index].size for index in stored), default=0))


def run(schedule: Schedule, problem: Problem, merge: rankings.Merger) -> None:
    """Solve a map with composed reducers. Its other outputs come last, as one may overwrite an operand."""
    composed = positions(problem)
    for position in composed:
        for step in schedule.steps_of(partial(_reduce, schedule, problem, position, merge)):
            schedule.emit(step)
    if others := [index for index in range(len(problem.outputs)) if index not in composed]:
        schedule.solve(problem.with_outputs(others))


def _ranked_axis(output: Output) -> int | None:
    return output.reduced_axes[0] if output.reducer and output.reducer.k and output.reduced_axes else None


def _reads_the_sums(problem: Problem, position: int) -> bool:
    """Whether the sums of a product, once they are stored, will be `_held`."""
    node, axis = problem.graph.nodes[problem.graph.results[position]], _ranked_axis(problem.outputs[position])
    return node.op == "acc" and axis in (None, len(problem.shape) - 1)


def _held(problem: Problem, position: int) -> View | None:
    """The operand that holds an output's values as they must be read, if there is one."""
    node, axis = problem.graph.nodes[problem.graph.results[position]], _ranked_axis(problem.outputs[position])
    view = problem.operands[node.value] if node.op == "operand" else None
    return (
        view
        if view and view.dtype is node.dtype and (axis is None or view.is_contiguous_along(axis))
        else None
    )


def _reduce(schedule: Schedule, problem: Problem, position: int, merge: rankings.Merger) -> None:
    output, values = problem.outputs[position], _held(problem, position)
    axis = _ranked_axis(output)
    if values is None:
        order = sorted(range(len(problem.shape)), key=lambda each: each == axis)
        shape = [problem.shape[each] for each in order]
        room = schedule.scratch(problem.result_types[position], shape, VECTOR_BYTES)
        values = room.permuted([order.index(each) for each in range(len(order))])
        schedule.solve(problem.with_outputs([position])._replace(outputs=(Output(values),)))
    if output.reducer and output.reducer.k:
        results = [(1, 0) if each == axis else pair for each, pair in enumerate(values.axes)]
        candidates = values.with_axes([*results, (1, 0) if axis is None else values.axes[axis]])
        merge(rankings.merge_of(problem, output, candidates, None))
    else:
        _logsumexp(schedule, problem, values, output.view)


def _logsumexp(schedule: Schedule, problem: Problem, values: View, target: View) -> None:
    dtype, shape = values.dtype, target.stored_shape
    largest, total = (schedule.scratch(dtype, shape) for _ in range(2))
    maxima, sums = Output(largest.broadcast(problem.shape), MAX), Output(total.broadcast(problem.shape), SUM)
    builder = GraphBuilder()
    first, second = (builder.add(Node("operand", dtype, value=index)) for index in range(2))
    shares = builder.finish([builder.apply("exp", builder.apply("sub", first, second))])
    finish = builder.finish([with_log_of(builder, first, second)]).rewritten(lambda leaf: leaf)
    schedule.solve(
        problem._replace(graph=passthrough("operand", [dtype]), operands=(values,), outputs=(maxima,))
    )
    schedule.solve(problem._replace(graph=shares, operands=(values, maxima.view), outputs=(sums,)))
    schedule.solve(maps.map_of(problem.device, finish, [largest, total], [target._replace(shape=shape)]))
