"""The general product: any types, strides and summed axes."""

from __future__ import annotations

from functools import partial
from math import prod
from pathlib import Path

from ..._core.problem import Problem, product_of
from ..._core.protocols import Schedule
from ..._core.sizes import ceil_div
from ..._core.view import View
from ..._runtime.cuda import elementwise, groups
from ..._runtime.cuda.launch import CudaStep
from ..._runtime.cuda.sizes import divisors, integers
from ..._runtime.kernel_names import name_for
from . import factors
from .costs import LAUNCH_SECONDS, memory_seconds, multiply_add_rate
from .factors import Offer

_GRID = 16  # threads along a side of a block, and terms in a step
_EFFICIENCY = {
    1: 0.19,
    2: 0.28,
    4: 0.53,
    8: 0.62,
}  # of the arithmetic units, by the side of a thread's square
_STEP_SECONDS = 0.55e-6  # the least: a step waits for its loads
_MOST_SUM_BYTES = 256  # of one thread's registers
_SHORTEST_STRETCH, _SHORTEST_OF_FEW = 8, 3  # in steps
_FEW_SUMS = 1 << 14  # in the output; a larger one takes too long to add up from short stretches


def offers(problem: Problem) -> list[Offer]:
    product = product_of(problem)
    found, shortest = [], _SHORTEST_OF_FEW if prod(problem.shape) <= _FEW_SUMS else _SHORTEST_STRETCH
    for side in _EFFICIENCY:
        if side * side * len(product.b) * product.accumulator.size > _MOST_SUM_BYTES:
            continue
        if side == 1 and not (product.accumulator.kind == "int" and product.accumulator.size == 8):
            continue  # only their multiplications are slow enough to hide two loads each
        name, steps = f"tiled-{_GRID * side}", prod(_sums(problem))
        found.append(Offer(name, _seconds(problem, side, 1), partial(_step, side, False)))
        wanted = 2 * problem.device.multiprocessors // prod(_tiles(problem, side))
        splits = min(wanted, steps // shortest)
        if splits > 1 and side < max(_EFFICIENCY) and not problem.invariant:
            splits = ceil_div(steps, ceil_div(steps, splits))
            seconds = _seconds(problem, side, splits)
            found.append(Offer(f"{name}-split", seconds, partial(_step, side, True), splits))
    return found


def _tiles(problem: Problem, side: int) -> tuple[int, ...]:
    if problem.grouped_axis == "rows":
        # Each group may add a partial tile. The rows past the last end are one group more.
        return 1, ceil_div(problem.m, _GRID * side) + problem.shape[0], ceil_div(problem.n, _GRID * side)
    return (*problem.batch, ceil_div(problem.m, _GRID * side), ceil_div(problem.n, _GRID * side))


def _sums(problem: Problem) -> tuple[int, ...]:
    product = product_of(problem)
    return (*product.summed, ceil_div(product.k, _GRID))


def _seconds(problem: Problem, side: int, splits: int) -> float:
    product = product_of(problem)
    blocks_each = ceil_div(prod(_tiles(problem, side)) * splits, problem.device.multiprocessors)
    step_work = (_GRID * side) ** 2 * _GRID * len(product.b)
    rate = multiply_add_rate(problem.device, product.accumulator) * _EFFICIENCY[side]
    step = max(blocks_each * step_work / rate, _STEP_SECONDS)
    steps = ceil_div(prod(_sums(problem)), splits) + (side - 1) / 2  # the epilogue's rounds
    busy = max(steps * step - _STEP_SECONDS, 1.3 * _STEP_SECONDS)  # the launch counts the first wait
    return LAUNCH_SECONDS + max(busy, memory_seconds(problem.device, problem.traffic))


def _step(side: int, is_split: bool, problem: Problem, schedule: Schedule) -> CudaStep:
    product = product_of(problem)
    tiles, sums = _tiles(problem, side), _sums(problem)
    stretch = ceil_div(prod(sums), problem.shape[0] if is_split else 1)
    constants = {
        **factors.constants(problem),
        "SIDE": side,
        "SPLIT": is_split,
        "GROUPING": groups.grouping(problem.groups),
        "A_K_INNER": _is_last_inner(product.a),
        "B_K_INNER": _is_last_inner(product.b[0].transposed()),
    }
    return CudaStep(
        f"product in tiles of {_GRID * side}x{_GRID * side}, without tensor cores",
        problem.device,
        elementwise.source(problem, Path(__file__).with_name("tiled.cuh"), constants),
        name_for(problem, "cuda", "tiled", _GRID * side, _GRID * side),
        grid=prod(tiles),
        block=_GRID * _GRID,
        shared_bytes=0,
        fields=[
            *factors.fields(problem),
            divisors(tiles),
            divisors(sums),
            integers(prod(sums), stretch, problem.shape[0]),
            *groups.fields(problem.groups),
        ],
    )


def _is_last_inner(view: View) -> bool:
    down, right = map(abs, view.strides[-2:])
    return down == 0 or 0 < right <= down
