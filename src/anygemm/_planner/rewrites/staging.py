"""Sends the outputs through workspace, for a call whose `out` overlaps an input."""

from __future__ import annotations

from ..._core.problem import Output, Problem
from ..._core.protocols import Schedule
from ..._core.view import VECTOR_BYTES, WORKSPACE
from . import maps


def staged(schedule: Schedule, problem: Problem) -> tuple[Problem, list[Problem]]:
    """The problem storing to workspace, and the copies to its real outputs."""
    if problem.is_contraction:
        from .contract.contraction import OUT, contraction_of

        if contraction := contraction_of(problem):  # whose result must stay one dense array, complex or not
            result = contraction.arrays[OUT]
            room = schedule.scratch(result.dtype, result.shape)
            whole = problem._replace(outputs=tuple(map(Output, room.components)))
            return whole, [maps.copy(problem.device, room, result)]
    outputs, copies = [], []
    for output in problem.outputs:
        if output.view.slot == WORKSPACE:  # a ranking's state, whose results are stored last anyway
            outputs.append(output)
            continue
        target = output.view._replace(shape=output.view.stored_shape)
        room = schedule.scratch(target.dtype, target.shape, VECTOR_BYTES)
        outputs.append(output._replace(view=room.broadcast(problem.shape)))
        copies.append(maps.copy(problem.device, room, target))
    return problem._replace(outputs=tuple(outputs)), copies
