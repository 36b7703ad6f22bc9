"""A launch for each index of a batch axis, where there are more of those than a tensor map has."""

from __future__ import annotations

from ..._core.problem import Problem
from . import tma


def spare_axis(problem: Problem) -> int | None:
    """The shortest batch axis that no output reduces, if one has to go."""
    if problem.product is None:
        return None
    summed_axes = len(problem.product.summed)
    if len(problem.batch) + max(summed_axes, problem.precision == "split") <= tma.MAX_OUTER_AXES:
        return None
    kept = [
        axis for axis in range(len(problem.batch)) if all(view.strides[axis] for view, _ in problem.outputs)
    ]
    return min(kept, key=problem.shape.__getitem__, default=None)


def at(problem: Problem, axis: int, index: int) -> Problem:
    return problem.map_views(lambda view, _: view.at(axis, index))
