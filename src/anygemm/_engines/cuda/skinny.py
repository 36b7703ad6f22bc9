"""Products with only a few rows or columns, whose time is that of reading the large factor once."""

from __future__ import annotations

from functools import partial
from math import gcd, prod
from pathlib import Path
from typing import NamedTuple

from ..._core.dtypes import INT32
from ..._core.problem import Factor, Problem, product_of
from ..._core.protocols import Copy, Schedule
from ..._core.sizes import ceil_div
from ..._core.view import VECTOR_BYTES, View
from ..._runtime.cuda import elementwise
from ..._runtime.cuda.launch import CudaStep
from ..._runtime.cuda.sizes import WARP, aligned_width, divisors, integers, power_of_two
from ..._runtime.kernel_names import name_for
from . import factors
from .costs import (
    LAUNCH_SECONDS,
    RESIDENT_THREADS,
    ROUND_TRIP_SECONDS,
    memory_seconds,
    multiply_add_rate,
    overlapped,
)
from .factors import Offer

_MOST_ROWS = 8
_MOST_SUM_BYTES = 128  # of one thread: registers, and its share of shared memory
_LIGHT_SUM_BYTES = 32  # a thread with no more fits in 64 registers
_CACHE_LINE = 128
_LOAD_SECONDS = 23e-12  # of a multiprocessor, for one thread's load, however few bytes it fetches
_LIGHT_TRAFFIC, _IDLE_ROUND_TRIP_SECONDS = 1 << 20, 0.55e-6  # so few bytes never queue
_ROW_READS = (64, 128, 256, 512)  # bytes of one row of b that a block may read together


class _Constants(NamedTuple):
    """The constants of skinny.cuh, which spells them in capitals."""

    interleaved: bool
    rows: int
    columns: int
    terms: int
    depth: int
    threads: int
    blocks: int  # resident on one multiprocessor


def offers(problem: Problem) -> list[Offer]:
    product = product_of(problem)
    if product.summed:
        return []
    is_transposed = problem.n < problem.m and len(product.b) == 1
    wide = problem.transposed() if is_transposed else problem
    if wide.m > min(_MOST_ROWS, _MOST_SUM_BYTES // (len(product.b) * product.accumulator.size)):
        return []
    layout = _layout(wide)
    resident = problem.device.multiprocessors * layout.blocks * layout.threads
    found: dict[str, Offer] = {}
    for lanes in _lane_counts(wide, layout):
        filling = min(resident // (_teams(wide, layout) * lanes), product.k // (layout.terms * lanes))
        for splits in {1, max(filling, 1)}:
            name, seconds = "skinny-split" if splits > 1 else "skinny", _seconds(wide, layout, lanes, splits)
            if name not in found or seconds < found[name].seconds:
                step = partial(_step, is_transposed, layout, lanes, splits > 1)
                found[name] = Offer(name, seconds, step, splits)
    return list(found.values())


def _layout(problem: Problem) -> _Constants:
    product = product_of(problem)
    rows, parts = power_of_two(problem.m), len(product.b)
    down, right = map(abs, product.b[0].strides[-2:])
    interleaved = 0 < right < down
    if rows == 2 and aligned_width(product.b[0], -1 if interleaved else -2) * product.b[0].dtype.size < 4:
        rows = 4  # a kernel less, where other values of M need copies as well
    column_bytes = rows * parts * product.accumulator.size
    room = _MOST_SUM_BYTES // column_bytes
    if interleaved:
        columns = gcd(problem.n, room, *(aligned_width(part, -1) for part in product.b))
    else:
        # More columns spread the cost of reading and converting `a`.
        columns = min((2 if rows == 1 else 4) // parts, room, power_of_two(problem.n))
    # Either way, a multiprocessor has 4096 loads in flight.
    is_light = rows == 1 and columns * column_bytes <= _LIGHT_SUM_BYTES
    loads, resident = (4, RESIDENT_THREADS) if is_light else (8, RESIDENT_THREADS // 2)
    terms = gcd(product.k, 2 * VECTOR_BYTES // product.a.dtype.size, 64 // rows)
    if interleaved:
        terms = gcd(terms, aligned_width(product.a, -1), loads // parts)
    else:
        terms = gcd(terms, *(aligned_width(part, -2) for part in product.b))
    if (columns if interleaved else terms) * product.b[0].dtype.size < 8:
        loads *= 2
    depth = max(loads // (parts * (terms if interleaved else columns)), 1)
    threads = 512 if is_light and interleaved else 256
    return _Constants(interleaved, rows, columns, terms, depth, threads, resident // threads)


def _teams(problem: Problem, layout: _Constants) -> int:
    return prod(problem.batch) * ceil_div(problem.n, layout.columns)


def _lane_counts(problem: Problem, layout: _Constants) -> set[int]:
    product = product_of(problem)
    teams, steps = _teams(problem, layout), product.k // layout.terms
    most = min(power_of_two(steps + 1) // 2, layout.threads)
    if layout.interleaved:
        across = [read // (layout.columns * product.b[0].dtype.size) for read in _ROW_READS]
        # A block takes several narrow matrices, or gives all its threads to one.
        limits = power_of_two(teams), power_of_two(ceil_div(problem.n, layout.columns))
        return {min(max(layout.threads // min(x, limit), 1), most) for x in across for limit in limits}
    # Many short threads even out the last wave, but each ends by combining its sums with its team's.
    wanted = 3 * problem.device.multiprocessors * RESIDENT_THREADS // (2 * min(layout.rows, 4))
    return {min(max(power_of_two(ceil_div(wanted, teams)), min(most // 4, WARP), 8), most)}


def _seconds(problem: Problem, layout: _Constants, lanes: int, splits: int) -> float:
    """The estimated time. Its counts of instructions are fitted to timings on an H100."""
    product, device = product_of(problem), problem.device
    blocks = ceil_div(_teams(problem, layout) * lanes * splits, layout.threads)
    blocks_each = ceil_div(blocks, device.multiprocessors)
    steps_each = ceil_div(product.k // layout.terms, lanes * splits)
    rounds = ceil_div(blocks_each, layout.blocks) * ceil_div(steps_each, layout.depth)

    columns = layout.columns * len(product.b)
    step_work = layout.terms * (1.6 * layout.rows * columns + 1.2 * (layout.rows + columns))
    work = blocks_each * layout.threads * (steps_each * step_work + 22 * layout.rows * columns + 100)
    width = layout.columns if layout.interleaved else layout.terms
    loads = blocks_each * layout.threads * steps_each * (layout.rows + layout.terms * columns / width)
    # Most of that work is not multiplying, so the slow multiplications of 64-bit integers count for less.
    rate = multiply_add_rate(device, INT32 if product.accumulator.kind == "int" else product.accumulator)
    arithmetic = work / rate + loads * _LOAD_SECONDS

    row_read = layout.threads // lanes * layout.columns * product.b[0].dtype.size
    reads_part_lines = layout.interleaved and row_read < _CACHE_LINE
    memory = memory_seconds(device, problem.traffic) * (1.1 if reads_part_lines else 0.91)
    round_trip = ROUND_TRIP_SECONDS if problem.traffic > _LIGHT_TRAFFIC else _IDLE_ROUND_TRIP_SECONDS
    busy = overlapped(ROUND_TRIP_SECONDS + (rounds - 1) * round_trip, arithmetic, memory)
    # The prefetches hide most of the launch, and each row lengthens the final sums.
    return LAUNCH_SECONDS * (0.2 + 0.2 * layout.rows + _needs_copy(product.a, layout)) + busy


def _has_adjacent_rows(a: View, layout: _Constants) -> bool:
    """Whether a step's terms of all the rows are one aligned block."""
    size = a.dtype.size
    block = min(layout.rows * layout.terms * size, VECTOR_BYTES)
    is_dense = a.axes[-2:] == ((layout.rows, size), (a.shape[-1], layout.rows * size))
    return is_dense and gcd(a.alignment, *a.strides[:-2]) % block == 0


def _needs_copy(a: View, layout: _Constants) -> bool:
    if layout.terms == 1 or _has_adjacent_rows(a, layout):
        return False
    # One element may fill a whole access, so a full width does not show that the terms are neighbours.
    width = min(layout.terms, VECTOR_BYTES // a.dtype.size)
    return not (a.is_contiguous_along(-1) and aligned_width(a, -1) >= width)


def _step(
    is_transposed: bool, layout: _Constants, lanes: int, is_split: bool, problem: Problem, schedule: Schedule
) -> CudaStep:
    if is_transposed:
        problem = problem.transposed()
    product = product_of(problem)
    if _needs_copy(product.a, layout):
        a = schedule.copy(product.a, Copy("the small factor is not aligned along K"))
        product = product_of(problem := problem.with_factors([Factor(a), *problem.factors[1:]]))
    splits = problem.shape[0] if is_split else 1
    constants = {
        **factors.constants(problem),
        **{name.upper(): value for name, value in layout._asdict().items()},
        "SPLIT": is_split,
        "A_ROWS_ADJACENT": _has_adjacent_rows(product.a, layout),
    }
    sizes = (*problem.batch, 1, ceil_div(problem.n, layout.columns))
    steps = product.k // layout.terms
    counts = (prod(sizes), steps, ceil_div(steps, splits), lanes.bit_length() - 1)
    return CudaStep(
        f"skinny product, {layout.rows}x{layout.columns} elements to a team of {lanes} threads",
        problem.device,
        elementwise.source(problem, Path(__file__).with_name("skinny.cuh"), constants),
        name_for(problem, "cuda", "skinny", layout.rows, layout.columns),
        grid=ceil_div(prod(sizes) * lanes, layout.threads),
        block=layout.threads,
        shared_bytes=0,
        fields=[*factors.fields(problem), divisors(sizes), integers(*counts)],
    )
