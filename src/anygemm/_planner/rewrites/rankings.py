"""Gives argmax, argmin and topk their running state in workspace, and finishes their results from it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod

from ..._core.dtypes import INT64, DType
from ..._core.graph import Graph, GraphBuilder, Node, constant, passthrough
from ..._core.problem import Device, Output, Problem
from ..._core.protocols import Schedule
from ..._core.rankings import NO_INDEX, Merge, State
from ..._core.reducers import Ranked, Reducer
from ..._core.view import View
from . import maps

_CPU_STRETCH, _GPU_STRETCH = 1 << 18, 1 << 12
_ENOUGH_RECORDS = 1024  # to keep a device busy

Merger = Callable[[Merge], None]  # emits the step
_Source = tuple[Ranked, State]  # one span of the columns that a result chooses among


def with_states(
    schedule: Schedule, problem: Problem, merge: Merger
) -> tuple[Problem, list[Callable[[], None]]]:
    """The problem with a state in place of each ranking's results, and the work that then stores them."""
    outputs: dict[int, Output] = {}  # by position
    firsts: dict[object, View] = {}  # the values and the indices of a topk share a state
    results: dict[Output, list[_Source]] = {}
    for position, (view, reducer) in enumerate(problem.outputs):
        if not (reducer and reducer.result):
            outputs[position] = problem.outputs[position]
            continue
        bare, shape = reducer._replace(result=None), [size if stride else 1 for size, stride in view.axes]
        over_rows = problem.groups and problem.groups.reduced_over_rows[position : position + 1]
        key = problem.graph.results[position], bare, tuple(shape), over_rows
        if key not in firsts:
            firsts[key] = _started(schedule, problem.device, bare, problem.result_types[position], shape)
            outputs[position] = Output(firsts[key].broadcast(problem.shape), bare)
        source = reducer.result, State.at(firsts[key], reducer.k)
        results.setdefault(Output(view, bare), []).append(source)
    if not results:
        return problem, []
    finishes: list[Callable[[], None]] = [
        partial(_finish, schedule, problem.device, merge, *each) for each in results.items()
    ]
    if (groups := problem.groups) and groups.reduced_over_rows:
        kept = tuple(groups.reduced_over_rows[position] for position in outputs)
        problem = problem._replace(groups=groups._replace(reduced_over_rows=kept))
    return problem.with_outputs(list(outputs))._replace(outputs=tuple(outputs.values())), finishes


def merge_of(problem: Problem, output: Output, values: View, positions: View | None) -> Merge:
    """The Merge that takes in candidates from the whole of the problem's reduced axis."""
    assert output.reducer
    length = problem.shape[output.reduced_axes[0]] if output.reduced_axes else 1
    state = State.at(output.view, output.reducer.k)
    return Merge(problem.device, output.reducer, state, values, positions, length)


def in_stretches(schedule: Schedule, merge: Merge, count: Callable[[View], None]) -> list[Merge]:
    """One warp or thread merges a record, so a few long rows are first ranked a stretch at a time."""
    device, reducer, _, values, positions, _ = merge
    (*results, width), length = values.shape, _CPU_STRETCH if device.kind == "cpu" else _GPU_STRETCH
    stretches, rest = divmod(width, length)
    if positions or stretches < 4 or prod(results) >= _ENOUGH_RECORDS:
        return [merge]
    shape = (*results, stretches)
    best, indices = (schedule.scratch(dtype, (*shape, reducer.k)) for dtype in (values.dtype, INT64))
    state, numbers = (
        State(best, indices, schedule.scratch(INT64, (*shape, 1))),
        schedule.scratch(INT64, shape[-1:]),
    )
    _empty(schedule, device, reducer, state)
    count(numbers)
    numbers = numbers.with_axes([*numbers.axes, (1, 0)]).broadcast(state.seen.shape)
    schedule.solve(maps.map_of(device, _affine(length, 0), [numbers], [state.seen]))
    cut = values.with_axes(
        [*values.axes[:-1], (stretches, length * values.dtype.size), (length, values.dtype.size)]
    )
    best, indices = (
        x.with_axes([*x.axes[:-2], (stretches * reducer.k, x.dtype.size)]) for x in (best, indices)
    )
    return [
        merge._replace(state=state, values=cut, length=0),
        merge._replace(values=best, positions=indices, length=width - rest),
        *([merge._replace(values=values.sliced(-1, width - rest, rest), length=rest)] if rest else []),
    ]


def _empty(schedule: Schedule, device: Device, reducer: Reducer, state: State) -> None:
    marks = Graph((reducer.start(state.values.dtype), constant(NO_INDEX, INT64)), (0, 1))
    schedule.solve(maps.map_of(device, marks, [], [state.values, state.indices]))


def _started(schedule: Schedule, device: Device, reducer: Reducer, dtype: DType, shape: list[int]) -> View:
    """Allocate empty records, and give a view of the first value of each."""
    records = schedule.scratch(INT64, (*shape, State.words(dtype, reducer.k)))
    first = records.at(len(shape), 0)._replace(dtype=dtype)
    _empty(schedule, device, reducer, state := State.at(first, reducer.k))
    schedule.solve(maps.zero_fill(device, state.seen))
    return first


def _finish(
    schedule: Schedule, device: Device, merge: Merger, output: Output, sources: list[_Source]
) -> None:
    (view, reducer), (ranked, state) = output, sources[0]
    assert reducer
    shape = state.values.shape
    if 0 in shape:
        return
    if len(sources) > 1:  # a split or a join has cut the row into spans, which were ranked apart
        state = State.at(_started(schedule, device, reducer, state.values.dtype, list(shape[:-1])), reducer.k)
        # The spans lie along N, or along M where b is a vector and the problem has been transposed.
        filled = min(reducer.k, prod(size for size, stride in view.axes[-2:] if not stride))
        indices = schedule.scratch(INT64, (*shape[:-1], filled))
        for span, own in sources:
            schedule.solve(
                maps.map_of(
                    device, _affine(span.step, span.start), [own.indices.sliced(-1, 0, filled)], [indices]
                )
            )
            merge(Merge(device, reducer, state, own.values.sliced(-1, 0, filled), indices, 0))
    source = state.indices if ranked.gives_indices else state.values
    target = view.with_axes(list(zip(shape, (*view.strides, ranked.stride), strict=True)))
    schedule.solve(maps.map_of(device, passthrough("operand", [source.dtype]), [source], [target]))


def _affine(factor: int, addend: int) -> Graph:
    builder = GraphBuilder()
    x, times, plus = map(
        builder.add, (Node("operand", INT64), constant(factor, INT64), constant(addend, INT64))
    )
    return builder.finish([builder.apply("add", builder.apply("mul", x, times), plus)])
