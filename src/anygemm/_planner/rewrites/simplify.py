"""Rewrites that every problem goes through: empty sizes, and fewer axes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..._core.dtypes import FLOAT32
from ..._core.problem import Axes, Problem
from ..._core.reducers import LOGSUMEXP
from ..._core.view import View
from .maps import fill, zero_fill


def simplified(problem: Problem) -> list[Problem]:
    """Problems with no empty size and as few axes as strides allow, which together do the same."""
    if problem.groups:
        return [problem]
    if 0 in problem.shape:
        # A sum of nothing is zero, and its logarithm is -inf. No other reduction may be empty.
        fills = (
            fill(problem.device, view, reducer.start(FLOAT32))
            if reducer is LOGSUMEXP
            else zero_fill(problem.device, view)
            for view, reducer in problem.outputs
            if reducer
        )
        return [simple for each in fills for simple in simplified(each)]
    if problem.product and problem.product.terms == 0:
        problem = problem._replace(product=None, graph=problem.graph.with_zero_sums())
    while fewer := _merge_summed_axis(problem) or _merge_batch_axis(problem):
        problem = fewer
    return [problem]


def _merged(view: View, outer: int, inner: int) -> View:
    axes = list(view.axes)
    (outer_size, outer_stride), (inner_size, inner_stride) = axes[outer], axes[inner]
    axes[inner] = outer_size * inner_size, outer_stride if inner_size == 1 else inner_stride
    del axes[outer]
    return view.with_axes(axes)


def _all_merge(views: Sequence[View], outer: int, inner: int) -> bool:
    long = (view for view in views if view.shape[outer] != 1 and view.shape[inner] != 1)
    return all(view.strides[outer] == view.strides[inner] * view.shape[inner] for view in long)


def _factor_views(problem: Problem) -> tuple[Sequence[View], Sequence[View]]:
    """Those of a, and those of b."""
    of_a, *of_b = [factor.views for factor in problem.factors] or [()]
    return of_a, [view for views in of_b for view in views]


def _merge_summed_axis(problem: Problem) -> Problem | None:
    """Merge one summed axis into K or into another."""
    if problem.product is None or not problem.product.summed:
        return None

    def merged(outer: int, inner: int | None, view: View, axes: Axes) -> View:
        return view if axes.k is None else _merged(view, outer, axes.k if inner is None else inner)

    (of_a, of_b), first = _factor_views(problem), len(problem.batch)
    summed = range(first, first + len(problem.product.summed))
    for outer in reversed(summed):
        # An encoded factor has no stride that could repeat it along K.
        if not problem.encoding and _all_merge(of_a, outer, -1) and _all_merge(of_b, outer, -2):
            return problem.map_views(partial(merged, outer, None))
        for inner in summed:
            if inner != outer and _all_merge([*of_a, *of_b], outer, inner):
                return problem.map_views(partial(merged, outer, inner))
    return None


def _merge_batch_axis(problem: Problem) -> Problem | None:
    """Fold one batch axis into M, where b is the same along it, or else merge it into another."""

    def merged(outer: int, inner: int, view: View, axes: Axes) -> View:
        return view.at(outer, 0) if inner == -2 and axes.m is None else _merged(view, outer, inner)

    batch, (of_a, of_b) = range(len(problem.batch)), _factor_views(problem)
    with_rows = (*problem.elementwise_views, *of_a)
    folds = [(outer, -2) for outer in reversed(batch) if all(view.strides[outer] == 0 for view in of_b)]
    merges = [(outer, inner) for outer in batch for inner in batch if inner != outer]
    for outer, inner in folds + merges:
        if _all_merge(with_rows, outer, inner) and (inner == -2 or _all_merge(of_b, outer, inner)):
            return problem.map_views(partial(merged, outer, inner))
    return None
