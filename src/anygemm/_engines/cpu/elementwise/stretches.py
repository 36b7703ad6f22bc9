"""Fuses reductions along rows into a product.

Each row is cut into stretches. A task takes one stretch of some rows, a block at a time and in order, and
leaves a record for each row. A later step joins a row's records. The problem alone decides the stretches
and the blocks' columns, so bits do not depend on threads.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from ...._core.dtypes import INT32
from ...._core.problem import Output, Problem, product_of
from ...._core.protocols import Schedule
from ...._core.sizes import ceil_div, even_block
from ...._core.view import View
from .. import grid
from ..isa import Isa
from ..kernel import Frame
from . import epilogue, reducing_epilogue, row_states
from .reducing_epilogue import layouts

REDUCERS = ("sum", "max", "min", "logsumexp", "argmax", "argmin", "topk")

_MULTIPLE = 384  # of a stretch's columns: the width of every tile divides it
_MAX_LENGTH = 1 << 16  # so that a stretch's chain of sums stays short
_MAX_REDUCTIONS = 8  # each may have a buffer on the stack
_ENOUGH_TASKS, _TASK_ROWS = 64, 256  # so many rows repay packing b
_LEAST_MULTIPLIES, _MOST_MULTIPLIES = 1 << 20, 1 << 30  # in a task of that many rows
_COLUMNS_FOR_A_PLACE = 2048  # a topk starts afresh in each stretch, and at first takes in most values
_FEW_ROWS, _LONG_K = 64, 1024


def refusal(problem: Problem) -> str | None:
    """Why the problem's reductions need a pass of their own, whatever the kernel."""
    product, reduced, last = product_of(problem), layouts(problem), len(problem.shape) - 1
    for at, (reducer, dtype) in reduced.items():
        if last not in problem.outputs[at].reduced_axes:
            return "only reductions along rows are fused"
        if min(dtype.size, product.accumulator.size) < 4:
            return "only reductions of 32 or 64 bits are fused"
        if problem.invariant and dtype.kind == "float" and not reducer.k:
            return "the order of a fused reduction would depend on M"
    if len(reduced) > _MAX_REDUCTIONS or problem.n > INT32.limits[1]:
        return "the epilogue's reductions are too large to fuse"
    tasks = prod(problem.batch) * ceil_div(problem.m, _FEW_ROWS) * ceil_div(problem.n, _MULTIPLE)
    if product.terms >= _LONG_K and tasks < _ENOUGH_TASKS // 2:
        return "the sums are few and long, so threads share them better unfused"
    return None


def _length(problem: Problem) -> int:
    """The columns of a stretch: as many as leave threads enough tasks, and keep each task brief."""
    rows, product = min(problem.m, _TASK_ROWS), product_of(problem)
    multiplies = max(rows, 8) * product.terms * len(product.b)  # in a column; fewer rows are no quicker
    shared = problem.n * prod(problem.batch) * ceil_div(problem.m, rows) // _ENOUGH_TASKS
    places = max(reducer.k for _, reducer in problem.outputs if reducer)
    filling = (places > 1) * places * _COLUMNS_FOR_A_PLACE * min(rows, _FEW_ROWS) // _FEW_ROWS
    wanted = max(shared, filling, _LEAST_MULTIPLIES // multiplies)
    return even_block(
        problem.n, min(wanted, _MOST_MULTIPLIES // multiplies, _MAX_LENGTH) + _MULTIPLE - 1, _MULTIPLE
    )


def _count(problem: Problem) -> int:
    return ceil_div(problem.n, _length(problem))


def record_bytes(problem: Problem) -> int:
    return prod(problem.shape[:-1]) * _count(problem) * sum(each.size for each in layouts(problem).values())


def build(problem: Problem, schedule: Schedule, multiply: Callable[[Problem], None]) -> None:
    """`multiply` emits a kernel that uses `divide` and `call_words`."""
    count, reduced, outputs = _count(problem), layouts(problem), list(problem.outputs)
    records = {}
    for at, layout in reduced.items():
        records[at] = schedule.scratch(
            layout.dtype, (*problem.shape[:-1], count * layout.size // layout.dtype.size)
        )
        outputs[at] = Output(records[at].sliced(-1, 0, 1).broadcast(problem.shape), layout.reducer)
    multiply(problem._replace(outputs=tuple(outputs)))
    for at, layout in reduced.items():
        _join(problem, schedule, problem.outputs[at], records[at].sliced(-1, 0, count * layout.places))


def _join(problem: Problem, schedule: Schedule, output: Output, values: View) -> None:
    assert output.reducer
    *rows, (count, _) = values.axes
    if output.reducer.k:
        positions = values._replace(dtype=INT32, offset=values.offset + count * values.dtype.size)
        candidates = (x.with_axes([*rows, (1, 0), (count, x.dtype.size)]) for x in (values, positions))
        schedule.merge_candidates(problem, output, *candidates)
        return
    joining = schedule.second_pass(problem, [values], [output._replace(view=output.view.sliced(-1, 0, 1))])
    if not joining.outputs[0].reduced_axes:  # a row's one record is its result
        joining = joining._replace(outputs=(Output(joining.outputs[0].view),))
    schedule.solve(joining)


def divide(
    problem: Problem, threads: int, limits: tuple[int, int], multiples: tuple[int, int], costs: grid.Costs
) -> grid.TaskGrid:
    """As `grid.divide`, for a problem that may have reductions."""
    if not problem.reduces:
        return grid.divide(problem.shape, threads, limits, multiples, costs)
    length = _length(problem)
    assert _MULTIPLE % multiples[1] == 0
    width = even_block(min(length, problem.n), min(limits[1], row_states.MAX_COLUMNS), multiples[1])
    cut = grid.divide(problem.shape, threads, (limits[0], length), (multiples[0], length), costs)
    return cut._replace(narrowed_to=width)


def call_words(isa: Isa, problem: Problem, frame: Frame) -> list[int]:
    """As `epilogue.call_words`, for a problem that may have reductions."""
    if not problem.reduces:
        return epilogue.call_words(isa, problem, frame)
    return reducing_epilogue.call_words(isa, problem, frame, _length(problem), _count(problem))
