"""Estimates of the library's time, with the copies and the further pass of a route."""

from __future__ import annotations

from math import prod, sqrt
from typing import NamedTuple

from ..._core.dtypes import FLOAT64, INT8
from ..._core.problem import Problem, product_of
from ..._core.sizes import ceil_div, round_up
from .route import Route, is_in_vectors, uses_tensor_cores, uses_tf32

_PASS_SECONDS = 2e-6
_ATTAINABLE_BANDWIDTH = 0.87
# Its aligned tensor-core kernels, as fitted to random products on an H100
_QUICK_CALL_SECONDS = 2.3e-6
_EPILOGUE_TERMS = 195  # take as long as storing an element
_KEPT_BYTES = 6e6  # of the result, which stay in L2
_BYTE_SECONDS = 12e-12  # into one multiprocessor
_STEP_SECONDS = 0.1e-6  # for 128 bytes of K
_SPLIT_SECONDS = 4.8e-6  # where more steps would take longer, it splits K
# Both its estimate and ours are off by some 8%. Where they are close, the library is the safe choice.
_PREFERENCE, _MOST_PREFERENCE_SECONDS = 0.04, 2e-6
# Operations a second on one multiprocessor. Only sm_90's were measured; the rest follow datasheets.
_HALF_RATES = {(8, 0): 2.4e12, (9, 0): 5.47e12, (10, 0): 9e12}
_DOUBLE_RATES = {(8, 0): 0.16e12, (9, 0): 0.45e12, (10, 0): 0.25e12}
_OTHER_HALF_RATE, _OTHER_DOUBLE_RATE = 1e12, 6e9
_SINGLE_RATE = 0.38e12


class _Kernels(NamedTuple):
    """One of the library's slower families of kernels, as fitted to random products on an H100."""

    tile: int
    rate: float  # as shares of the best
    bandwidth: float
    call_seconds: float
    tile_seconds: float  # the least that a multiprocessor spends on one
    term_seconds: float  # of K, which a block adds one after another
    split_seconds: float  # where those would take longer it splits K, unless there is a batch


_WITHOUT_TENSOR_CORES = _Kernels(32, 1.0, 0.95, 2.2e-6, 0.28e-6, 17e-9, 5e-6)
_MISALIGNED = _Kernels(64, 0.18, 0.45, 2.0e-6, 0.47e-6, 18e-9, 3.7e-6)


def seconds(route: Route) -> float:
    problem, product, device = route.problem, product_of(route.problem), route.problem.device
    bandwidth = _ATTAINABLE_BANDWIDTH * device.bandwidth
    extra = 0.0
    for factor, copy in zip(problem.factors, route.copies, strict=True):
        if copy:
            copied_bytes = prod(factor.view.stored_shape) * (copy.dtype or factor.dtype).size
            extra += _PASS_SECONDS + (factor.view.stored_bytes + 2 * copied_bytes) / bandwidth
    if not route.fused:
        sums_bytes = prod(problem.shape) * len(product.b) * product.accumulator.size
        extra += _PASS_SECONDS + 2 * sums_bytes / bandwidth

    calls = len(product.b) * prod(problem.batch) // max(problem.batch, default=1)
    rate = _rate(route) * device.multiprocessors
    if not uses_tensor_cores(route):
        return extra + _slow_seconds(problem, _WITHOUT_TENSOR_CORES, calls, rate)
    # The route copies 8-bit factors unless they are aligned.
    if route.types[0].size > 1 and not is_in_vectors(route):
        return extra + _slow_seconds(problem, _MISALIGNED, calls, rate)
    fast = calls * _QUICK_CALL_SECONDS + _fast_seconds(route, rate)
    return extra + fast - min(_PREFERENCE * fast, _MOST_PREFERENCE_SECONDS)


def _slow_seconds(problem: Problem, kernels: _Kernels, calls: int, rate: float) -> float:
    device, tile = problem.device, kernels.tile
    tiles = prod(problem.batch) * ceil_div(problem.m, tile) * ceil_div(problem.n, tile)
    padding = tiles * tile * tile / prod(problem.shape)
    arithmetic = problem.flops * padding / (kernels.rate * rate)
    memory = problem.traffic / (kernels.bandwidth * _ATTAINABLE_BANDWIDTH * device.bandwidth)
    waiting = product_of(problem).k * kernels.term_seconds
    waiting = waiting if problem.batch else min(waiting, kernels.split_seconds)
    busy = arithmetic + tiles / device.multiprocessors * kernels.tile_seconds
    return calls * kernels.call_seconds + max(busy, memory, waiting)


def _fast_seconds(route: Route, rate: float) -> float:
    """The time on tensor cores. Waves are ignored, as one of the library's many tiles nearly always fits."""
    problem, product, device = route.problem, product_of(route.problem), route.problem.device
    short, long = sorted((problem.m, problem.n))
    elements = round_up(long, 64) * round_up(short, 8) * prod(problem.batch) * len(product.b)
    line_bytes = product.k * route.types[0].size
    written = sum(output.view.stored_bytes for output in problem.outputs)
    times = (
        2 * elements * (product.k + _EPILOGUE_TERMS) / rate,
        (problem.traffic - min(written / 2, _KEPT_BYTES)) / (_ATTAINABLE_BANDWIDTH * device.bandwidth),
        sqrt(prod(problem.shape) / device.multiprocessors) * line_bytes * _BYTE_SECONDS,
        min(line_bytes / 128 * _STEP_SECONDS, _SPLIT_SECONDS),
    )
    overlapped: float = sum(time**2.65 for time in times) ** (1 / 2.65)
    return overlapped


def _rate(route: Route) -> float:
    dtype, capability = route.types[0], route.problem.device.capability
    if dtype.real is FLOAT64:
        return _DOUBLE_RATES.get(capability, _OTHER_DOUBLE_RATE)
    if not uses_tensor_cores(route):
        return _SINGLE_RATE / (2 if capability <= (8, 0) else 1)
    rate = _HALF_RATES.get(capability, _OTHER_HALF_RATE)
    if dtype.size == 1:
        return rate * (1.3 if dtype is INT8 else 1.9)
    return rate * (0.53 if uses_tf32(route.problem, dtype) else 1)
