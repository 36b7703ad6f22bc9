"""Lays out a route's steps: the copies, the library's calls, and the epilogue's own pass."""

from __future__ import annotations

from math import prod

from ..._core.dtypes import UINT8, DType
from ..._core.problem import Problem
from ..._core.protocols import Schedule
from ..._core.view import View
from .route import Route, inner_axis_of_copy, uses_tf32
from .step import MatmulStep
from .unfusing import Band, bands

# Given less than 32 MiB the heuristic ranks other kernels first, some 20 times slower, though those it
# passes over need only a fraction of that. Only small products with a short K lose nothing by it.
_SMALL_WORKSPACE, _LARGE_WORKSPACE = 1 << 20, 32 << 20
_SHORT_K, _FEW_ELEMENTS = 128, 1 << 20


def build(problem: Problem, route: Route, rank: int, schedule: Schedule) -> None:
    if route.is_transposed:
        problem = problem.transposed()
    product = problem.product
    assert product is not None
    a = _factor(product.a, route.copies[0], route.types[0], -1, schedule)
    parts = tuple(_factor(part, route.copies[1], route.types[1], -2, schedule) for part in product.b)
    problem = problem._replace(product=product._replace(a=a, b=parts))
    is_small = product.k <= _SHORT_K and prod(problem.shape) <= _FEW_ELEMENTS
    workspace = schedule.scratch(UINT8, (_SMALL_WORKSPACE if is_small else _LARGE_WORKSPACE,))
    settings = product.accumulator, uses_tf32(problem, a.dtype), workspace, rank
    for band in [Band(a, parts, [route.fused], None)] if route.fused else bands(problem, route, schedule):
        for b, target in zip(band.b, band.targets, strict=True):
            schedule.emit(MatmulStep(problem.device, band.a, b, target, *settings))
        if band.rest:
            schedule.solve(band.rest)


def _factor(view: View, reason: str | None, dtype: DType, k_axis: int, schedule: Schedule) -> View:
    if reason is None:
        return view
    return schedule.copy(view, reason, dtype, inner_axis_of_copy(view, dtype, k_axis))
