"""Finishes a reduction whose first pass left partial results."""

from __future__ import annotations

from collections.abc import Sequence

from ..._core.graph import passthrough
from ..._core.problem import Output, Problem
from ..._core.reducers import SUM
from ..._core.view import View


def second_pass(problem: Problem, partials: Sequence[View], outputs: Sequence[Output]) -> Problem:
    shape = partials[0].shape
    totals = tuple(Output(view.broadcast(shape), reducer or SUM) for view, reducer in outputs)
    graph = passthrough("operand", [partial.dtype for partial in partials])
    return Problem(problem.device, shape, None, graph, tuple(partials), totals, invariant=problem.invariant)
