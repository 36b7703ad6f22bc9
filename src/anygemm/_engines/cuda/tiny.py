"""Products with a short K, such as batches of small matrices."""

from __future__ import annotations

from math import gcd, prod
from pathlib import Path
from typing import NamedTuple

from ..._core.problem import Problem, product_of
from ..._core.protocols import Schedule
from ..._core.sizes import ceil_div
from ..._core.view import VECTOR_BYTES, View
from ..._runtime.cuda import elementwise
from ..._runtime.cuda.launch import CudaStep
from ..._runtime.cuda.sizes import WARP, aligned_width, divisors, integers
from ..._runtime.kernel_names import name_for
from . import factors
from .costs import LAUNCH_SECONDS, ROUND_TRIP_SECONDS, memory_seconds, multiply_add_rate, overlapped
from .factors import Offer

THREADS = 128
MOST_ROWS = 4
TERMS_IN_FLIGHT = 16
_LONGEST_K = 32
_MOST_COLUMNS = 4
_BYTES_IN_A_WAIT = 340  # that a warp reads along a row of a column-major b, for each further round trip
_L1_BYTES_A_SECOND = 110e9  # delivered to the threads of one multiprocessor
_THREAD_SECONDS = 1.2e-9  # of a multiprocessor, however little the thread does


class _Share(NamedTuple):
    """What one thread computes, and how many terms it reads at a time."""

    rows: int
    columns: int
    run: int


def offers(problem: Problem) -> list[Offer]:
    product = product_of(problem)
    if product.summed or product.k > _LONGEST_K:
        return []
    return [Offer("tiny", _seconds(problem), _step)]


def _share(problem: Problem) -> _Share:
    product = product_of(problem)
    a, b = product.a, product.b[0]
    widest = max(view.dtype.size for view in (b, *problem.elementwise_views))
    columns = gcd(problem.n, _MOST_COLUMNS, VECTOR_BYTES // widest)
    run = gcd(product.k, max(aligned_width(a, -1), aligned_width(b, -2)), 8)
    # A thread with whole rows to itself uses only part of each sector that a load of its warp fetches.
    most = MOST_ROWS if problem.n > columns else MOST_ROWS // 2
    rows = ceil_div(problem.m, ceil_div(problem.m, most)) if problem.batch else most
    return _Share(rows, columns, run)


def _sizes(problem: Problem, share: _Share) -> tuple[int, ...]:
    return (*problem.batch, ceil_div(problem.m, share.rows), problem.n // share.columns)


def _cycles_of_a_load(b: View, share: _Share) -> int:
    """For a warp that reads a column-major b. Its threads lie in many cache lines, or meet in a bank."""
    across, stride = min(b.shape[-1] // share.columns, WARP), share.columns * abs(b.strides[-1])
    if across < WARP // 2:  # the warp spans several rows or matrices
        return 4 * min(max(across, 4), 8)
    lines, ways = across * min(stride, 128) // 128, across * gcd(stride, 128) // 128
    return max(lines // 4, ways, 1)


def _seconds(problem: Problem) -> float:
    product, share, device = product_of(problem), _share(problem), problem.device
    b = product.b[0]
    b_bytes = max(share.columns * b.dtype.size, 4)
    if not b.is_contiguous_along(-1):
        b_bytes = 2 * share.columns * _cycles_of_a_load(b, share) // share.run
    threads_each = prod(_sizes(problem, share)) / device.multiprocessors
    terms_each = threads_each * product.k
    loads = terms_each * (share.rows * max(product.a.dtype.size, 4 / share.run) + b_bytes * len(product.b))
    work = terms_each * share.rows * share.columns * len(product.b)
    arithmetic = 2 * work / multiply_add_rate(device, product.accumulator)
    waiting = ROUND_TRIP_SECONDS * product.k / _LONGEST_K
    if not b.is_contiguous_along(-1):
        waiting *= 1 + min(problem.n, WARP * share.columns) * b.dtype.size / _BYTES_IN_A_WAIT
    memory = memory_seconds(device, problem.traffic)
    busy = overlapped(max(loads / _L1_BYTES_A_SECOND, arithmetic), memory)
    return LAUNCH_SECONDS + waiting + max(busy, threads_each * _THREAD_SECONDS)


def _step(problem: Problem, schedule: Schedule) -> CudaStep:
    product, share = product_of(problem), _share(problem)
    sizes = _sizes(problem, share)
    constants = {
        **factors.constants(problem),
        "THREADS": THREADS,
        "K": product.k,
        "ROWS": share.rows,
        "RUN": share.run,
        "RUNS_IN_FLIGHT": ceil_div(TERMS_IN_FLIGHT, share.run * len(product.b)),
        "A_WIDE": aligned_width(product.a, -1) >= share.run,
        "B_WIDE_ROWS": all(1 < share.columns <= aligned_width(part, -1) for part in product.b),
        "B_WIDE_COLUMNS": all(aligned_width(part, -2) >= share.run for part in product.b),
    }
    return CudaStep(
        f"short product, {share.rows}x{share.columns} elements a thread",
        problem.device,
        elementwise.source(problem, Path(__file__).with_name("tiny.cuh"), constants, share.columns),
        name_for(problem, "cuda", "tiny", share.rows, share.columns),
        grid=ceil_div(prod(sizes), THREADS),
        block=THREADS,
        shared_bytes=0,
        fields=[*factors.fields(problem), divisors(sizes), integers(prod(sizes))],
    )
