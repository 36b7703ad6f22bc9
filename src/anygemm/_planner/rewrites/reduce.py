"""Finishes a reduction whose first pass left partial results."""

from __future__ import annotations

from collections.abc import Sequence

from ..._core.graph import passthrough
from ..._core.problem import Output, Problem
from ..._core.reducers import SUM
from ..._core.view import View


def second_pass(problem: Problem, partials: Sequence[View], outputs: Sequence[Output]) -> Problem:
    shape = partials[0].shape
    totals = []
    for view, reducer in outputs:
        strides = (0,) * (len(shape) - len(view.shape)) + view.strides
        totals.append(Output(view.with_axes(list(zip(shape, strides, strict=True))), reducer or SUM))
    graph = passthrough("operand", [partial.dtype for partial in partials])
    return Problem(
        problem.device, shape, None, graph, tuple(partials), tuple(totals), invariant=problem.invariant
    )
