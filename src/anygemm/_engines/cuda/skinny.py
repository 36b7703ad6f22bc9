"""Products with only a few rows or columns, whose time is that of reading the large factor once."""

from __future__ import annotations

from functools import partial
from math import gcd, prod
from typing import NamedTuple

from ..._core.problem import Problem
from ..._core.protocols import Schedule
from ..._core.view import View
from ..._runtime.cuda.launch import KernelStep
from . import elementwise, factors
from .costs import LAUNCH_SECONDS, RESIDENT_THREADS, ROUND_TRIP_SECONDS, memory_seconds, multiply_add_rate
from .factors import Offer, product_of
from .sizes import WARP, WIDEST_ACCESS, aligned_width, ceil_div, divisors, integers, power_of_two

MOST_ROWS = 8
THREADS = 256
LOADS_IN_FLIGHT = 4  # of one thread
PREFETCHES = 4  # loads of one thread that are requested before the previous kernel ends
FEWEST_COLUMNS = 2
NARROWEST_READ = 128  # bytes of one row of b that a block reads together
OVERSUBSCRIPTION = 0.75
_MOST_SUM_BYTES = 128  # of one thread: registers, and its share of shared memory
_FEWEST_ROUNDS = 2  # of a stretch


class _Layout(NamedTuple):
    """The constants of skinny.cuh, and how the work is shared out."""

    interleaved: bool
    rows: int
    columns: int
    terms: int
    depth: int
    steps: int
    teams: int
    lanes: int


def offers(problem: Problem) -> list[Offer]:
    product = product_of(problem)
    if product.summed or len({part.strides for part in product.b}) > 1:
        return []
    is_transposed = problem.n < problem.m and len(product.b) == 1
    wide = problem.transposed() if is_transposed else problem
    row_bytes = len(product.b) * product.accumulator.size
    if wide.m > min(MOST_ROWS, _MOST_SUM_BYTES // row_bytes):
        return []
    layout = _layout(wide)
    found = [Offer("skinny", _seconds(wide, layout, 1), partial(_step, is_transposed, layout, False))]
    wanted = problem.device.multiprocessors * RESIDENT_THREADS // (2 * layout.teams * layout.lanes)
    splits = min(wanted, layout.steps // (layout.lanes * layout.depth * _FEWEST_ROUNDS))
    if splits > 1:
        step = partial(_step, is_transposed, layout, True)
        found.append(Offer("skinny-split", _seconds(wide, layout, splits), step, splits))
    return found


def _layout(problem: Problem) -> _Layout:
    product = product_of(problem)
    b, rows, parts = product.b[0], power_of_two(problem.m), len(product.b)
    down, right = map(abs, b.strides[-2:])
    interleaved = 0 < right < down
    room = _MOST_SUM_BYTES // (rows * parts * product.accumulator.size)
    a_room = gcd(2 * WIDEST_ACCESS // product.a.dtype.size, 64 // rows)
    if interleaved:
        columns = gcd(problem.n, room, *(aligned_width(part, -1) for part in product.b))
        terms = gcd(product.k, a_room, aligned_width(product.a, -1), max(LOADS_IN_FLIGHT // parts, 1))
    else:
        terms = gcd(product.k, a_room, *(aligned_width(part, -2) for part in product.b))
        # More columns spread the cost of reading and converting `a`.
        columns = min(max((FEWEST_COLUMNS if rows == 1 else 4) // parts, 1), room, power_of_two(problem.n))
    steps = product.k // terms
    depth = max(LOADS_IN_FLIGHT // (parts * (terms if interleaved else columns)), 1)
    teams = prod(problem.batch) * ceil_div(problem.n, columns)
    useful = min(power_of_two(steps // depth + 1) // 2 or 1, THREADS)
    resident = int(problem.device.multiprocessors * RESIDENT_THREADS * OVERSUBSCRIPTION)
    lanes = min(useful, power_of_two(ceil_div(resident // min(rows, 2), teams)))
    if interleaved:
        lanes = min(lanes, THREADS // min(power_of_two(teams), NARROWEST_READ // (columns * b.dtype.size)))
    else:
        lanes = max(lanes, min(useful, WARP), min(power_of_two(steps), 4))
    return _Layout(interleaved, rows, columns, terms, depth, steps, teams, lanes)


def _seconds(problem: Problem, layout: _Layout, splits: int) -> float:
    product, device = product_of(problem), problem.device
    blocks_each = ceil_div(ceil_div(layout.teams * layout.lanes * splits, THREADS), device.multiprocessors)
    steps_each = ceil_div(layout.steps, layout.lanes * splits)
    waves = ceil_div(blocks_each * THREADS, RESIDENT_THREADS)
    waiting = waves * ceil_div(steps_each, layout.depth) * ROUND_TRIP_SECONDS
    weights = layout.columns * len(product.b) * layout.terms
    step_work = weights * (1.5 * layout.rows + 2) + 12  # conversions, loads and addresses included
    closing_work = 10 * layout.rows * layout.columns + 100
    work = blocks_each * THREADS * (steps_each * step_work + closing_work)
    arithmetic = work / multiply_add_rate(device, product.accumulator)
    copying = LAUNCH_SECONDS * _needs_copy(product.a, layout)
    return LAUNCH_SECONDS + copying + max(waiting, arithmetic, memory_seconds(device, problem.traffic))


def _has_adjacent_rows(a: View, layout: _Layout) -> bool:
    """Whether a step's terms of all the rows are one aligned block."""
    size = a.dtype.size
    block = min(layout.rows * layout.terms * size, WIDEST_ACCESS)
    is_dense = a.axes[-2:] == ((layout.rows, size), (a.shape[-1], layout.rows * size))
    return is_dense and gcd(a.alignment, *a.strides[:-2]) % block == 0


def _needs_copy(a: View, layout: _Layout) -> bool:
    is_wide = aligned_width(a, -1) >= min(layout.terms, WIDEST_ACCESS // a.dtype.size)
    return not (is_wide or _has_adjacent_rows(a, layout))


def _step(
    is_transposed: bool, layout: _Layout, is_split: bool, problem: Problem, schedule: Schedule
) -> KernelStep:
    if is_transposed:
        problem = problem.transposed()
    product = product_of(problem)
    if _needs_copy(product.a, layout):
        product = product._replace(a=schedule.copy(product.a, "the small factor is not aligned along K"))
        problem = problem._replace(product=product)
    splits = problem.shape[0] if is_split else 1
    constants = {
        **factors.constants(problem),
        "THREADS": THREADS,
        "BLOCKS": max(RESIDENT_THREADS // THREADS // (1 if layout.rows == 1 else 2), 1),
        "INTERLEAVED": layout.interleaved,
        "SPLIT": is_split,
        "ROWS": layout.rows,
        "COLUMNS": layout.columns,
        "TERMS": layout.terms,
        "DEPTH": layout.depth,
        "PREFETCH": layout.depth * PREFETCHES // LOADS_IN_FLIGHT,
        "A_ROWS_ADJACENT": _has_adjacent_rows(product.a, layout),
    }
    sizes = (*problem.batch, 1, ceil_div(problem.n, layout.columns))
    counts = (prod(sizes), layout.steps, ceil_div(layout.steps, splits), layout.lanes.bit_length() - 1)
    return KernelStep(
        f"skinny product, {layout.rows}x{layout.columns} elements to a team of {layout.lanes} threads",
        problem.device,
        elementwise.source(problem, ["factors.cuh", "teams.cuh", "skinny.cuh"], constants),
        "skinny",
        grid=ceil_div(prod(sizes) * layout.lanes, THREADS),
        block=THREADS,
        shared_bytes=0,
        fields=[*factors.fields(problem), divisors(sizes), integers(*counts)],
    )
