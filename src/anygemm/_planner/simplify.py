"""Rewrites that every problem goes through: empty sizes, and fewer axes."""

from __future__ import annotations

from collections.abc import Sequence

from .._core.problem import Problem
from .._core.view import View
from .rewrites import with_zero_sums, zero_fill


def simplified(problem: Problem) -> list[Problem]:
    """Problems with no empty size and as few axes as strides allow, which together do the same."""
    if problem.groups:
        return [problem]
    if 0 in problem.shape:
        fills = (zero_fill(problem.device, view) for view, reduce in problem.outputs if reduce)  # empty sums
        return [simple for fill in fills for simple in simplified(fill)]
    if problem.product and problem.product.terms == 0:
        problem = problem._replace(product=None, graph=with_zero_sums(problem.graph))
    while fewer := _merge_summed_axis(problem) or _merge_batch_axis(problem):
        problem = fewer
    return [problem]


def _can_merge(view: View, outer: int, inner: int) -> bool:
    if view.shape[outer] == 1 or view.shape[inner] == 1:
        return True
    return view.strides[outer] == view.strides[inner] * view.shape[inner]


def _merged(view: View, outer: int, inner: int) -> View:
    axes = list(view.axes)
    (outer_size, outer_stride), (inner_size, inner_stride) = axes[outer], axes[inner]
    axes[inner] = outer_size * inner_size, outer_stride if inner_size == 1 else inner_stride
    del axes[outer]
    return view.with_axes(axes)


def _dropped(view: View, axis: int) -> View:
    return view.with_axes(view.axes[:axis] + view.axes[axis + 1 :])


def _all_merge(views: Sequence[View], outer: int, inner: int) -> bool:
    return all(_can_merge(view, outer, inner) for view in views)


def _merge_summed_axis(problem: Problem) -> Problem | None:
    """Merge one summed axis into K or into another."""
    product = problem.product
    if product is None:
        return None
    first = len(problem.batch)
    summed = range(first, first + len(product.summed))
    into_k = [] if product.panels else [(-1, -2)]  # panels have no stride that could repeat them along K
    for outer in reversed(summed):
        for in_a, in_b in [*into_k, *((axis, axis) for axis in summed if axis != outer)]:
            if _can_merge(product.a, outer, in_a) and _all_merge(product.b, outer, in_b):
                a, b = (
                    _merged(product.a, outer, in_a),
                    tuple(_merged(part, outer, in_b) for part in product.b),
                )
                return problem._replace(product=product._replace(a=a, b=b, summed=a.shape[first:-2]))
    return None


def _merge_batch_axis(problem: Problem) -> Problem | None:
    """Fold one batch axis into M, where b is the same along it, or else merge it into another."""
    product = problem.product
    rows = (*problem.elementwise_views, *((product.a,) if product else ()))
    parts = product.b if product else ()
    batch = range(len(problem.batch))
    folds = [(outer, -2) for outer in reversed(batch) if all(part.strides[outer] == 0 for part in parts)]
    merges = [(outer, inner) for outer in batch for inner in batch if inner != outer]
    for outer, inner in folds + merges:
        if _all_merge(rows, outer, inner) and (inner == -2 or _all_merge(parts, outer, inner)):
            if product:
                b = tuple(
                    _dropped(part, outer) if inner == -2 else _merged(part, outer, inner) for part in parts
                )
                product = product._replace(a=_merged(product.a, outer, inner), b=b)
            return problem.with_views(lambda view: _merged(view, outer, inner))._replace(product=product)  # noqa: B023
    return None
