"""Solves a problem a band at a time, so that its workspace does not grow with the product.

One axis is cut at a time. A band that is still too large is cut again when it is planned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd
from typing import Any, Literal, NamedTuple

from ..._core.dtypes import FLOAT64, INT64
from ..._core.graph import GraphBuilder, Node, constant, passthrough
from ..._core.problem import Axes, Device, Output, Problem
from ..._core.protocols import Launch, Schedule, Step
from ..._core.sizes import ceil_div, round_up
from ..._core.view import View
from . import maps

_CPU_BYTES = 15 << 20
_GPU_BYTES = 31 << 20  # with cuBLASLt's own workspace, within 64 MiB
_MULTIPLES = (256, 16)  # of rows or columns: whole tiles, or at least what the 8-bit kernels need
_SQUARE = 2048  # rows of a band whose columns are cut too


class Cut(NamedTuple):
    axis: int  # of the problem's shape, from its end
    size: int  # of a band


def limit(device: Device) -> int:
    """The most bytes that a band's sums may take."""
    return _CPU_BYTES if device.kind == "cpu" else _GPU_BYTES


def cut(problem: Problem, needed_bytes: int, along: Literal["rows", "columns"] | None = None) -> Cut | None:
    """How to cut a problem whose workspace grows with its size, or None if it fits or cannot be cut."""
    if needed_bytes <= limit(problem.device):
        return None

    def share(axis: int) -> int:
        return max(problem.shape[axis] * limit(problem.device) // needed_bytes, 1)

    shape = problem.shape
    batch = [] if problem.groups else [axis for axis in range(-len(shape), -2) if shape[axis] > 1]
    axis = max([*batch, -2], key=shape.__getitem__)
    most = share(axis)
    # The order of a row's reduction must not depend on M, as the width of a band would.
    has_loose_columns = problem.encoding is None or problem.encoding.has_loose_columns
    is_wide = problem.n > _MULTIPLES[-1]
    can_cut_columns = has_loose_columns and is_wide and not (problem.invariant and problem.reduces)
    if along == "columns" and not can_cut_columns:
        return None
    # Thin bands of rows would each read all of b.
    if along == "columns" or (axis == -2 and most < _MULTIPLES[0] and along is None):
        if batch and along is None:
            axis = max(batch, key=shape.__getitem__)
            most = share(axis)
        elif can_cut_columns:
            axis, most = (-2, _SQUARE) if problem.m > _SQUARE and along is None else (-1, share(-1))
    multiple = 1 if axis < -2 else next((each for each in _MULTIPLES if each <= most), _MULTIPLES[-1])
    count = ceil_div(shape[axis], max(most - most % multiple, multiple))
    return Cut(axis, round_up(ceil_div(shape[axis], count), multiple)) if count > 1 else None


def run(schedule: Schedule, problem: Problem, cut: Cut, solve: Callable[[Problem], None]) -> None:
    problem, between, after = _with_running_state(schedule, problem, cut)

    def solve_band(band: Problem) -> None:
        solve(band)
        for step in between:
            schedule.solve(step)

    count, rest = divmod(problem.shape[cut.axis], cut.size)
    band, moves = _moving(problem, cut)
    schedule.emit(Loop(schedule.steps_of(lambda: solve_band(band)), count, moves))
    if rest:
        solve_band(problem.band(cut.axis, count * cut.size, rest))
    for step in after:
        schedule.solve(step)


def _with_running_state(
    schedule: Schedule, problem: Problem, cut: Cut
) -> tuple[Problem, list[Problem], list[Problem]]:
    """Starts what all bands share in workspace. Gives the problem, and the maps between and after bands."""
    device, outputs = problem.device, list(problem.outputs)
    between, after = list[Problem](), list[Problem]()
    for position, (view, reducer) in enumerate(problem.outputs):
        if reducer and not reducer.k and not view.strides[cut.axis]:  # a ranking has its state already
            dtype = problem.result_types[position]
            wide = FLOAT64 if dtype.kind == "float" else dtype  # so that a long chain of bands loses nothing
            shape = [size if stride else 1 for size, stride in view.axes]  # there may be no groups
            partial, total = (schedule.scratch(each, shape) for each in (dtype, wide))
            outputs[position] = Output(partial.broadcast(problem.shape), reducer)
            schedule.solve(maps.fill(device, total, reducer.start(wide)))
            between.append(maps.map_of(device, reducer.combine(wide), [total, partial], [total]))
            result = view._replace(shape=total.shape)
            after.append(maps.map_of(device, passthrough("operand", [wide]), [total], [result]))
    if (groups := problem.groups) and groups.axis == "rows" and cut.axis == -2:
        # Each band counts the groups' ends from its own first row.
        ends = schedule.scratch(INT64, (1, *groups.ends.shape))
        schedule.solve(_less(problem, groups.ends.broadcast(ends.shape), ends, 0))
        between.append(_less(problem, ends, ends, cut.size))
        problem = problem._replace(groups=groups._replace(ends=ends.at(0, 0)))
    return problem._replace(outputs=tuple(outputs)), between, after


def _less(problem: Problem, source: View, target: View, amount: int) -> Problem:
    """The map `target = maximum(source - amount, 0)`."""
    builder = GraphBuilder()
    end, step, zero = map(builder.add, (Node("operand", INT64), constant(amount, INT64), constant(0, INT64)))
    graph = builder.finish([builder.apply("maximum", builder.apply("sub", end, step), zero)])
    return maps.map_of(problem.device, graph, [source], [target])


class Move(NamedTuple):
    slot: int  # of the call
    stride: int  # in bytes, from one band to the next


def _moving(problem: Problem, cut: Cut) -> tuple[Problem, list[Move]]:
    """The first band, whose slots are positions in the list of moves."""
    moves: dict[Move, int] = {}

    def moving(view: View, axes: Axes) -> View:
        axis = axes.of(cut.axis, len(problem.shape))
        move = Move(view.slot, 0 if axis is None else view.strides[axis] * cut.size)
        slot, alignment = moves.setdefault(move, len(moves)), gcd(view.pointer_alignment, move.stride)
        return view._replace(slot=slot, pointer_alignment=alignment)

    moved = problem.map_views(moving)
    if groups := problem.groups:
        slot = moves.setdefault(Move(groups.ends.slot, 0), len(moves))
        moved = moved._replace(groups=groups._replace(ends=groups.ends._replace(slot=slot)))
    return moved.band(cut.axis, 0, cut.size), list(moves)


class Loop(NamedTuple):
    """Runs the steps of one band for each of several, with their addresses moved on each time."""

    body: Sequence[Step]
    bands: int
    moves: Sequence[Move]

    @property
    def description(self) -> str:
        return f"for each of {self.bands} bands: ({'; '.join(step.description for step in self.body)})"

    def load(self) -> Launch:
        launches = [step.load() for step in self.body]

        def launch(pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
            for index in range(self.bands):
                moved = [*(pointers[slot] + index * stride for slot, stride in self.moves), pointers[-1]]
                for step in launches:
                    step(moved, numbers, stream)

        return launch
