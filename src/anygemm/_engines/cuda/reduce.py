"""Maps whose reductions all run over the same axes. The order of a sum depends only on the problem."""

from __future__ import annotations

from math import prod
from pathlib import Path

from ..._core.axes import axes_of, in_memory_order, merged, unit_axis, with_axes
from ..._core.problem import Output, Problem
from ..._core.protocols import Schedule
from ..._core.sizes import ceil_div
from ..._runtime.cuda import elementwise
from ..._runtime.cuda.launch import CudaStep
from ..._runtime.cuda.sizes import WARP, aligned_width, divisors, integers, power_of_two
from ..._runtime.kernel_names import name_for
from .costs import RESIDENT_THREADS

THREADS = 512
DEPTH = 4  # chunks that a thread has in flight
_CACHE_LINE = 128
_CACHED_BYTES = 16 << 20  # an operand this small was probably just written, and is still in L2
_MOST_STEPS = 32  # for one thread, before a second pass pays off
_INVARIANT_STRETCH = 1 << 16


def build(problem: Problem, schedule: Schedule) -> None:
    problem, kept_rank, interleaved = _arranged(problem)
    vector = _vector(problem)
    sizes = [*problem.shape[:-1], ceil_div(problem.n, vector)]
    first_kept = len(sizes) - kept_rank if interleaved else 0
    teams = prod(sizes[first_kept : first_kept + kept_rank])
    steps = prod(sizes) // teams
    lanes, splits = _shares(problem, teams, steps, vector, interleaved)
    stretch = ceil_div(steps, splits)
    splits = ceil_div(steps, stretch)
    second_pass = None
    if splits > 1:
        problem, second_pass = _in_two_passes(problem, splits, first_kept, schedule)
        sizes.insert(first_kept, splits)
    constants = {
        "THREADS": THREADS,
        "DEPTH": DEPTH,
        "INTERLEAVED": interleaved,
        "SPLIT": splits > 1,
        "KEPT_RANK": kept_rank + (splits > 1),
        "WIDEST_RESULT": _widest_reduction(problem),
    }
    counts = integers(teams * splits, steps, stretch, problem.n, lanes.bit_length() - 1)
    schedule.emit(
        CudaStep(
            f"reduction by teams of {lanes} threads" + f", in {splits} stretches" * (splits > 1),
            problem.device,
            elementwise.source(problem, Path(__file__).with_name("reduce.cuh"), constants, vector),
            name_for(problem, "cuda", "reduce", THREADS, vector),
            grid=ceil_div(teams * splits * lanes, THREADS),
            block=THREADS,
            shared_bytes=0,
            fields=[*elementwise.fields(problem), divisors(sizes), counts],
        )
    )
    if second_pass:
        schedule.solve(second_pass)


def _arranged(problem: Problem) -> tuple[Problem, int, bool]:
    """The problem with its axes as reduce.cuh wants them, how many are kept, and whether the last one is."""
    views = problem.elementwise_views
    result = len(problem.operands) + next(i for i, output in enumerate(problem.outputs) if output.reducer)
    axes = axes_of(problem)
    if not problem.invariant:
        axes = in_memory_order(axes, max(range(len(views)), key=lambda port: prod(views[port].stored_shape)))
    kept = merged(axis for axis in axes if axis.strides[result]) or [unit_axis(problem)]
    reduced = merged(axis for axis in axes if not axis.strides[result])
    interleaved = axes[-1].strides[result] != 0 and not problem.invariant
    return with_axes(problem, reduced + kept if interleaved else kept + reduced), len(kept), interleaved


def _vector(problem: Problem) -> int:
    if problem.invariant:
        return 1  # the layout, which changes with M, must not change the order
    vector = min(elementwise.widest_vector(problem), 32 // _widest_reduction(problem))
    plain = (output.view for output in problem.outputs if not output.reducer)
    return vector if problem.n >= vector and all(aligned_width(view, -1) >= vector for view in plain) else 1


def _widest_reduction(problem: Problem) -> int:
    types = problem.result_types
    return max(dtype.size for dtype, output in zip(types, problem.outputs, strict=True) if output.reducer)


def _shares(problem: Problem, teams: int, steps: int, vector: int, interleaved: bool) -> tuple[int, int]:
    """The lanes of a team, and the number of stretches that its steps are split into."""
    useful = min(power_of_two(ceil_div(steps, DEPTH)), THREADS)
    if problem.invariant:
        return useful, ceil_div(steps, _INVARIANT_STRETCH)
    resident = problem.device.multiprocessors * RESIDENT_THREADS
    lanes = min(useful, power_of_two(ceil_div(resident // 2, teams)))
    if interleaved:
        chunk_bytes = vector * max(view.dtype.size for view in problem.elementwise_views)
        # Memory wants a block to read whole lines of a row; L2 is better served by twice the blocks.
        read = _CACHE_LINE if problem.traffic > _CACHED_BYTES else _CACHE_LINE // 2
        lanes = min(lanes, THREADS // min(power_of_two(teams), read // chunk_bytes or 1))
    else:
        lanes = max(lanes, min(useful, WARP))
    if steps <= lanes * _MOST_STEPS:
        return lanes, 1
    return lanes, max(min(resident // (teams * lanes), steps // (lanes * DEPTH)), 1)


def _in_two_passes(problem: Problem, splits: int, axis: int, schedule: Schedule) -> tuple[Problem, Problem]:
    """The problem with a new `axis` of stretches and its reductions sent to workspace, and what remains."""
    order = list(range(1, len(problem.shape) + 1))
    order.insert(axis, 0)
    first = problem.with_leading_axis(splits)
    outputs, partials, finals = list(first.outputs), [], []
    for position, dtype in enumerate(problem.result_types):
        view, reducer = problem.outputs[position]
        if reducer:
            dense = schedule.scratch(dtype, (splits, *view.stored_shape))
            outputs[position] = Output(dense.broadcast(first.shape), reducer)
            partials.append(dense)
            finals.append(Output(view._replace(shape=view.stored_shape), reducer))
    first = first._replace(outputs=tuple(outputs)).map_views(lambda view, _: view.permuted(order))
    return first, schedule.second_pass(problem, partials, finals)
