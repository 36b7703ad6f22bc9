"""Rewrites that an engine asks for when it cannot take a problem as it is."""

from __future__ import annotations

from .._core import dtypes
from .._core.dtypes import DType
from .._core.graph import Graph, Node, constant, passthrough
from .._core.problem import Device, Output, Problem
from .._core.protocols import Schedule
from .._core.view import View

_RAW = {1: dtypes.UINT8, 2: dtypes.UINT16, 4: dtypes.UINT32, 8: dtypes.UINT64}
_CACHE_LINE = 128
_VECTOR = 16


def components(view: View) -> list[View]:
    return [view.component(index) for index in range(2 if view.dtype.kind == "complex" else 1)]


def copy_problem(device: Device, source: View, target: View) -> Problem:
    """The map that converts one view into another of the same shape."""
    sources, targets = components(source), components(target)
    working = target.dtype.real
    if source.dtype is target.dtype:
        # As bits, so that nothing is converted: a store to float8 would saturate an infinity.
        working = _RAW[working.size]
        sources, targets = ([view._replace(dtype=working) for view in views] for views in (sources, targets))
    elif working.kind == "float" and working.size < 4:
        working = dtypes.FLOAT32
    graph = passthrough("operand", [working] * len(sources))
    if len(targets) > len(sources):
        graph = Graph((*graph.nodes, constant(0, working)), (0, 1))
    return Problem(device, source.shape, None, graph, tuple(sources), tuple(map(Output, targets)))


def zero_fill(device: Device, view: View) -> Problem:
    """Zero has the same bits in every type. Broadcast axes are written once."""
    raw = _RAW[view.dtype.size]
    target = view._replace(dtype=raw).with_axes(
        [(size if stride else 1, stride) for size, stride in view.axes]
    )
    return Problem(device, target.shape, None, Graph((constant(0, raw),), (0,)), (), (Output(target),))


def with_zero_sums(graph: Graph) -> Graph:
    return graph.rewritten(lambda leaf: constant(0, leaf.dtype) if leaf.op == "acc" else leaf)


def copy(schedule: Schedule, device: Device, view: View, dtype: DType, inner_axis: int) -> View:
    if inner_axis == -2:
        return copy(schedule, device, view.transposed(), dtype, -1).transposed()
    source = view._replace(shape=(*view.stored_shape[:-2], *view.shape[-2:]))
    is_long = view.shape[-1] * dtype.size >= 4 * _CACHE_LINE
    target = schedule.scratch(dtype, source.shape, _CACHE_LINE if is_long else _VECTOR)
    schedule.solve(copy_problem(device, source, target))
    return target.broadcast(view.shape)


def scratch_for(schedule: Schedule, problem: Problem, dtype: DType) -> View:
    """Room for one value at each index that the problem computes. Groups of rows share one matrix."""
    is_shared = problem.groups is not None and problem.groups.axis == "rows"
    shape = problem.shape[1:] if is_shared else problem.shape
    return schedule.scratch(dtype, shape, _VECTOR).broadcast(problem.shape)


def unfuse(schedule: Schedule, problem: Problem) -> tuple[Problem, Problem]:
    product = problem.product
    assert product is not None
    sums = tuple(
        component
        for _ in product.b
        for component in components(scratch_for(schedule, problem, product.accumulator))
    )
    bare = problem._replace(
        graph=passthrough("acc", [product.accumulator.real] * len(sums)),
        operands=(),
        outputs=tuple(map(Output, sums)),
    )
    return bare, _reading_sums(problem, sums)


def _reading_sums(problem: Problem, sums: tuple[View, ...]) -> Problem:
    """The problem's epilogue as a map, which finds its accumulators in memory."""

    def read_back(leaf: Node) -> Node:
        if leaf.op == "acc":
            return leaf._replace(op="operand")
        return leaf._replace(value=len(sums) + leaf.value) if leaf.op == "operand" else leaf

    graph = problem.graph.rewritten(read_back)
    return problem._replace(product=None, graph=graph, operands=sums + problem.operands)


def stage_outputs(schedule: Schedule, problem: Problem) -> tuple[Problem, list[Problem]]:
    """The problem storing to workspace, and the copies to its real outputs, which may overlap its inputs."""
    outputs, copies = [], []
    for view, reduce in problem.outputs:
        target = view._replace(shape=view.stored_shape)
        staged = schedule.scratch(view.dtype, target.shape, _VECTOR)
        outputs.append(Output(staged.broadcast(view.shape), reduce))
        copies.append(copy_problem(problem.device, staged, target))
    return problem._replace(outputs=tuple(outputs)), copies
