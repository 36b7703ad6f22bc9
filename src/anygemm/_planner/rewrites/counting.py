"""Writes 0, 1, 2 and so on to workspace, for the operands that stand for `ops.indices`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core.problem import Problem
from ..._core.protocols import Launch, Schedule
from ..._core.view import COUNTING, View
from ..._runtime.host_arrays import array_at


def with_counts(schedule: Schedule, problem: Problem, count: Callable[[View], None]) -> Problem:
    """`count` emits the step that fills a vector."""
    views = [view for view in problem.operands if view.slot == COUNTING]
    if not views:
        return problem
    dtype = views[0].dtype
    room = schedule.scratch(dtype, (max(1, *(view.extent[1] // dtype.size for view in views)),))
    count(room)
    operands = [
        room._replace(shape=x.shape, strides=x.strides, offset=room.offset + x.offset) if x in views else x
        for x in problem.operands
    ]
    return problem._replace(operands=tuple(operands))


class OnTheHost(NamedTuple):
    target: View
    description: str = "NumPy's count of rows and columns"

    def load(self) -> Launch:
        return self._run

    def _run(self, pointers: Sequence[int], numbers: Sequence[Any], stream: int) -> None:
        target = array_at(self.target, pointers)
        target[:] = np.arange(len(target), dtype=target.dtype)
