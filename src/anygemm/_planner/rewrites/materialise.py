"""Writes a factor out in workspace, in a form that an engine can read."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ..._core.problem import Device, Factor, Problem
from ..._core.protocols import Copy, Schedule
from ..._core.view import VECTOR_BYTES, View
from . import bands, maps

_CACHE_LINE = 128


def copy(schedule: Schedule, device: Device, view: View, how: Copy) -> View:
    target = _room(schedule, view._replace(dtype=how.dtype or view.dtype), how.inner_axis)
    turn = View.transposed if how.inner_axis == -2 else lambda view: view
    schedule.solve(maps.copy(device, turn(view._replace(shape=target.shape)), turn(target)))
    return target.broadcast(view.shape)


def _room(schedule: Schedule, like: View, inner_axis: int) -> View:
    """Workspace for each distinct matrix of a view, with long rows starting on a cache line."""
    if inner_axis == -2:
        return _room(schedule, like.transposed(), -1).transposed()
    is_long = like.shape[-1] * like.dtype.size >= 4 * _CACHE_LINE
    shape = (*like.stored_shape[:-2], *like.shape[-2:])
    return schedule.scratch(like.dtype, shape, _CACHE_LINE if is_long else VECTOR_BYTES)


def with_copies(schedule: Schedule, problem: Problem, copies: Sequence[Copy | None]) -> Problem:
    """`copies` has an entry for each factor."""
    pairs = zip(problem.factors, copies, strict=True)
    return problem.with_factors([Factor(schedule.copy(x.view, how)) if how else x for x, how in pairs])


def with_like_parts(schedule: Schedule, problem: Problem) -> Problem:
    """Copy the parts of b if their strides differ, since engines read every part as they do the first."""
    product = problem.product
    if product is None or 0 in product.a.shape or len({part.strides for part in product.b}) == 1:
        return problem
    reason = "a part of b is gathered, as the epilogue takes its columns at different spacings"
    return with_copies(schedule, problem, [None, *[Copy(reason, inner_axis=-2)] * len(product.b)])


def prologue_cut(problem: Problem) -> bands.Cut | None:
    """The bands in which the factors that have a prologue fit the workspace."""
    a, *b = [prod(_result(x).shape) * _result(x).dtype.size if x.graph else 0 for x in problem.factors] or [0]
    return bands.cut(problem, a + sum(b), along="columns" if sum(b) > a else "rows")


def with_prologues_applied(schedule: Schedule, problem: Problem) -> Problem:
    """No engine fuses a prologue, so each runs as a map. Its result lies along K."""
    factors = list(problem.factors)
    for position, factor in enumerate(factors):
        if factor.graph:
            target = _room(schedule, _result(factor), -2 if position else -1)
            operands = [view._replace(shape=target.shape) for view in factor.views]
            prologue = maps.map_of(problem.device, factor.graph, operands, [target])
            schedule.solve(prologue._replace(numbers=problem.numbers))
            factors[position] = Factor(target.broadcast(factor.view.shape))
    return problem.with_factors(factors)


def _result(factor: Factor) -> View:
    """The shape and type of a prologue's result. It has each batch axis along which an operand varies."""
    batch = map(max, zip(*(view.stored_shape[:-2] for view in factor.views), strict=True))
    shape = (*batch, *factor.view.shape[-2:])
    return View(0, factor.dtype, shape, tuple(int(size > 1) for size in shape))
