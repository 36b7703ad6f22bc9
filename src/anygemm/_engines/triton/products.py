"""Ranks the tiles for a product."""

from __future__ import annotations

from ..._core.problem import Factor, Problem
from ..._core.protocols import Algorithm, Copy, Needs, Schedule, SplitK
from ..._core.view import VECTOR_BYTES, WORKSPACE, View, dense_strides
from . import product_kernel, targets
from .arithmetic import arithmetic_of
from .tiles import ProgramTile, seconds, tiles_for, vector_axis

MOST_PARTS = 8  # each has a share of shared memory of its own
_MOST_LISTED = 4
_COPY_REUSE = 256  # how many times each element must be used to repay copying it
_COPY_FLOPS = 2e8


def algorithms(problem: Problem) -> list[Algorithm]:
    a, *parts = problem.factors
    if len(parts) > MOST_PARTS:  # the planner runs each in turn, so the tile must suit them all
        one = problem.with_factors([a, min(parts, key=lambda part: part.view.alignment)])
        return [
            Algorithm(name, each * len(parts), tile, needs._replace(copies=[copy_a, *[copy_b] * len(parts)]))
            for name, each, tile, needs, _ in _ranked(one, is_transposed=False)
            for copy_a, copy_b in [needs.copies]
        ]
    view = problem.outputs[0].view
    is_column_major = view.strides[-2] == view.dtype.size and problem.n > 1 and not problem.reduces
    # Stores are fast along rows.
    turns = is_column_major and len(parts) == 1 and not (problem.groups or problem.invariant)
    return _ranked(problem.transposed() if turns else problem, turns)


def _ranked(problem: Problem, is_transposed: bool) -> list[Algorithm]:
    target = targets.target_of(problem.device)
    arithmetic, copies, factors = arithmetic_of(problem, target), _copies(problem), list(problem.factors)
    copying = 0.0
    for position, copy in enumerate(copies):
        if copy:
            copying += targets.LAUNCH_SECONDS + 3 * factors[position].view.stored_bytes / target.bandwidth
            factors[position] = Factor(_as_copied(factors[position].view, copy.inner_axis))
    problem, listed = problem.with_factors(factors), []
    for tile in tiles_for(problem, arithmetic, target):
        split = SplitK(tile.splits, "epilogue", row_alignment=VECTOR_BYTES) if tile.splits > 1 else None
        estimate = copying + seconds(problem, arithmetic, tile, target)
        listed.append(Algorithm(tile.name, estimate, tile, Needs(is_transposed, copies, split=split)))
    return sorted(listed, key=lambda algorithm: algorithm.seconds)[:_MOST_LISTED]


def build(problem: Problem, tile: ProgramTile, schedule: Schedule) -> None:
    target = targets.target_of(problem.device)
    problem = problem if problem.batch else problem.with_leading_axis(1)  # so it shares a batch's binary
    schedule.emit(product_kernel.step(problem, arithmetic_of(problem, target), tile, target))


def _copies(problem: Problem) -> list[Copy | None]:
    """For each factor, a copy into aligned vectors if that would repay its cost."""
    copies = []
    for position, view in enumerate(factor.view for factor in problem.factors):
        reuse = problem.m if position else problem.n
        is_worthwhile = reuse >= _COPY_REUSE and problem.flops >= _COPY_FLOPS and min(view.shape[-2:]) > 1
        inner_axis = -1 if abs(view.strides[-1]) <= abs(view.strides[-2]) else -2
        copy = Copy(f"{'b' if position else 'a'} is not made of aligned vectors", None, inner_axis)
        is_misaligned = vector_axis(view) is None and view.dtype.kind != "complex"
        copies.append(copy if is_worthwhile and is_misaligned else None)
    return copies


def _as_copied(view: View, inner_axis: int) -> View:
    """A view with the alignment that the copy will have."""
    if inner_axis == -2:
        return _as_copied(view.transposed(), -1).transposed()
    return View(WORKSPACE, view.dtype, view.shape, dense_strides(view.shape, view.dtype.size, 128), 0, 128)
