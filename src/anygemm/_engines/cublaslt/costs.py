"""Estimates of the library's time, with the copies and the further pass of a route."""

from __future__ import annotations

from math import prod

from ..._core.dtypes import FLOAT64, INT8
from ..._core.problem import Problem
from .matrices import as_stored
from .route import Route, is_aligned, uses_tensor_cores, uses_tf32

_CALL_SECONDS = 4.5e-6
_PASS_SECONDS = 2e-6
_TILE_SECONDS = 0.3e-6  # the least that a multiprocessor spends on one matrix of a batch
_ATTAINABLE_BANDWIDTH = 0.88
_MISALIGNED_EFFICIENCY = 0.15
# Operations a second on one multiprocessor. Only sm_90's were measured; the rest follow datasheets.
_HALF_RATES = {(8, 0): 2.4e12, (9, 0): 5.6e12, (10, 0): 9e12}
_DOUBLE_RATES = {(8, 0): 0.16e12, (9, 0): 0.45e12, (10, 0): 0.25e12}
_OTHER_HALF_RATE, _OTHER_DOUBLE_RATE = 1e12, 6e9
_SINGLE_RATE = 0.38e12


def seconds(problem: Problem, route: Route) -> float:
    if route.is_transposed:
        problem = problem.transposed()
    product, device = problem.product, problem.device
    assert product is not None
    bandwidth = _ATTAINABLE_BANDWIDTH * device.bandwidth
    extra = 0.0
    for views, reason, dtype in zip(((product.a,), product.b), route.copies, route.types, strict=True):
        for view in views if reason else ():
            extra += (
                _PASS_SECONDS + (view.stored_bytes + 2 * prod(view.stored_shape) * dtype.size) / bandwidth
            )
    if not route.fused:
        sums_bytes = prod(problem.shape) * len(product.b) * product.accumulator.size
        extra += _PASS_SECONDS + 2 * sums_bytes / bandwidth

    tile = 64 if uses_tensor_cores(problem, route) else 32
    padding = (problem.m + -problem.m % tile) * (problem.n + -problem.n % tile) / (problem.m * problem.n)
    arithmetic = problem.flops * padding / _rate(problem, route) + prod(problem.batch) * _TILE_SECONDS
    calls = len(product.b) * prod(problem.batch) // max(problem.batch, default=1)
    return (
        calls * _CALL_SECONDS + extra + max(arithmetic / device.multiprocessors, problem.traffic / bandwidth)
    )


def _rate(problem: Problem, route: Route) -> float:
    assert problem.product is not None
    dtype, capability = route.types[0], problem.device.capability
    if dtype.real is FLOAT64:
        return _DOUBLE_RATES.get(capability, _OTHER_DOUBLE_RATE)
    if not uses_tensor_cores(problem, route):
        return _SINGLE_RATE / (2 if capability <= (8, 0) else 1)
    rate = _HALF_RATES.get(capability, _OTHER_HALF_RATE)
    if dtype.size == 1:
        return rate * (1.3 if dtype is INT8 else 1.9)
    factors = (problem.product.a, problem.product.b[0])
    in_place = [view for view, reason in zip(factors, route.copies, strict=True) if not reason]
    rows = [as_stored(view).shape[-1] for view in factors] + [problem.n]
    is_whole = not any(length * dtype.size % 16 for length in rows)  # padding the pitch is not enough
    if not (is_whole and is_aligned(*in_place, *([route.fused.out] if route.fused else []))):
        rate *= _MISALIGNED_EFFICIENCY
    return rate * (0.53 if uses_tf32(problem, dtype) else 1)
