"""Ranks the tiles for a product, and wraps the chosen one in the passes that it needs."""

from __future__ import annotations

from functools import reduce

from ..._core.graph import Graph, GraphBuilder, passthrough
from ..._core.problem import Output, Problem
from ..._core.protocols import Algorithm, Schedule
from ..._core.view import WORKSPACE, View, dense_strides
from . import product_kernel, targets
from .arithmetic import arithmetic_of
from .tiles import ProgramTile, seconds, tiles_for, vector_axis
from .writer import VECTOR_BYTES

_MOST_LISTED = 4
_MOST_PARTS = 8  # each has a share of shared memory of its own
_COPY_REUSE = 256  # how many times each element must be used to repay copying it
_COPY_FLOPS = 2e8


def algorithms(problem: Problem) -> list[Algorithm]:
    a, *parts = _factors(problem)
    if len(parts) > _MOST_PARTS:
        each = algorithms(_with_factors(problem, [a, parts[0]]))
        return [algorithm._replace(seconds=algorithm.seconds * len(parts)) for algorithm in each]
    target, problem = targets.target_of(problem.device), _oriented(problem)
    arithmetic, copies = arithmetic_of(problem, target), _copies(problem)
    factors = _factors(problem)
    copied_bytes = sum(factors[position].stored_bytes for position in copies)
    copying = len(copies) * targets.LAUNCH_SECONDS + 3 * copied_bytes / target.bandwidth
    problem = _with_factors(
        problem, [_as_copied(view, copies[i]) if i in copies else view for i, view in enumerate(factors)]
    )
    listed = [
        Algorithm(tile.name, copying + seconds(problem, arithmetic, tile, target), tile)
        for tile in tiles_for(problem, arithmetic, target)
    ]
    return sorted(listed, key=lambda algorithm: algorithm.seconds)[:_MOST_LISTED]


def build(problem: Problem, tile: ProgramTile, schedule: Schedule) -> None:
    if len(_factors(problem)) - 1 > _MOST_PARTS:
        _build_part_by_part(problem, tile, schedule)
        return
    target, problem = targets.target_of(problem.device), _oriented(problem)
    arithmetic, factors = arithmetic_of(problem, target), _factors(problem)
    for position, inner_axis in _copies(problem).items():
        reason = f"{'b' if position else 'a'} is not made of aligned vectors"
        factors[position] = schedule.copy(factors[position], reason, inner_axis=inner_axis)
    problem, rest = _with_factors(problem, factors), None
    if tile.splits > 1:
        problem, rest = _split(problem, tile.splits, schedule)
    elif problem.reduces:
        problem, rest = schedule.unfuse(problem, "the triton engine reduces in a pass of its own")
    if not problem.batch:  # one matrix shares the binary of a batch
        problem = _with_leading_axis(problem, 1)
    schedule.emit(product_kernel.step(problem, arithmetic, tile, target))
    if rest:
        schedule.solve(rest)


def _build_part_by_part(problem: Problem, tile: ProgramTile, schedule: Schedule) -> None:
    bare, rest = schedule.unfuse(problem, f"the product is split into more than {_MOST_PARTS} parts")
    for part in bare.part_by_part():
        tiles = [algorithm.config for algorithm in algorithms(part)]  # the parts differ in alignment
        build(part, tile if tile in tiles else tiles[0], schedule)
    schedule.solve(rest)


def _factors(problem: Problem) -> list[View]:
    return [problem.product.a, *problem.product.b] if problem.product else []


def _with_factors(problem: Problem, factors: list[View]) -> Problem:
    product = problem.product
    return problem._replace(product=product and product._replace(a=factors[0], b=tuple(factors[1:])))


def _oriented(problem: Problem) -> Problem:
    """Stores are fast along rows."""
    view = problem.outputs[0].view
    is_column_major = view.strides[-2] == view.dtype.size and problem.n > 1 and not problem.reduces
    can_turn = len(_factors(problem)) == 2 and not (problem.groups or problem.invariant)
    return problem.transposed() if is_column_major and can_turn else problem


def _copies(problem: Problem) -> dict[int, int]:
    """The factors that are worth aligning, and the axis of each that is to be contiguous."""
    copies = {}
    for position, view in enumerate(_factors(problem)):
        reuse = problem.m if position else problem.n
        is_worthwhile = reuse >= _COPY_REUSE and problem.flops >= _COPY_FLOPS and min(view.shape[-2:]) > 1
        if is_worthwhile and vector_axis(view) is None and view.dtype.kind != "complex":
            copies[position] = -1 if abs(view.strides[-1]) <= abs(view.strides[-2]) else -2
    return copies


def _as_copied(view: View, inner_axis: int) -> View:
    """A view with the alignment that the copy will have."""
    if inner_axis == -2:
        return _as_copied(view.transposed(), -1).transposed()
    return View(WORKSPACE, view.dtype, view.shape, dense_strides(view.shape, view.dtype.size, 128), 0, 128)


def _with_leading_axis(problem: Problem, size: int) -> Problem:
    def extended(view: View) -> View:
        return view.broadcast((size, *view.shape))

    return _with_factors(problem.with_views(extended), list(map(extended, _factors(problem))))


def _split(problem: Problem, splits: int, schedule: Schedule) -> tuple[Problem, Problem]:
    """Products over stretches of K, and the map that adds them in order and applies the epilogue."""
    product = problem.product
    assert product is not None
    dtype, shape = product.accumulator.real, (splits, *problem.shape)
    partials = [schedule.scratch(dtype, shape, VECTOR_BYTES) for _ in range(product.accumulators)]
    stretches = _with_leading_axis(problem, splits)._replace(
        graph=passthrough("acc", [dtype] * len(partials)), operands=(), outputs=tuple(map(Output, partials))
    )
    slices = [partial.sliced(0, index, 1) for partial in partials for index in range(splits)]
    operands = (*problem.operands, *(view.with_axes(view.axes[1:]) for view in slices))
    graph = _summing(problem.graph, len(problem.operands), splits)
    return stretches, problem._replace(product=None, graph=graph, operands=operands)


def _summing(graph: Graph, first: int, splits: int) -> Graph:
    """The graph with each accumulator replaced by the sum of `splits` operands, numbered from `first`."""
    builder, moved = GraphBuilder(), list[int]()
    for node in graph.nodes:
        if node.op == "acc":
            start = first + node.value * splits
            terms = [builder.add(node._replace(op="operand", value=start + i)) for i in range(splits)]
            moved.append(reduce(lambda x, y: builder.apply("add", x, y), terms))
        else:
            moved.append(builder.add(node._replace(inputs=tuple(moved[source] for source in node.inputs))))
    return builder.finish([moved[result] for result in graph.results])
