"""Lays out the steps and the workspace that solve a problem."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from .. import _engines
from .._core.dtypes import DType
from .._core.problem import Problem
from .._core.protocols import Launch, Step
from .._core.view import WORKSPACE, View, dense_strides
from . import rewrites
from .select import Choice, Selection, engine_of, select
from .simplify import simplified

WORKSPACE_ALIGNMENT = 256


class Kernel:
    """The steps for one problem. While it is being built, it is the engines' `Schedule`."""

    def __init__(self, problem: Problem, choice: Choice, stage_outputs: bool = False) -> None:
        self.steps: list[Step] = []
        self.workspace_bytes = 0
        self.copies: list[str] = []
        self.unfused: list[str] = []
        self.selection: Selection | None = None  # None when there is nothing to compute
        self._device = problem.device
        # A named engine is meant for the product. Only the reference also does all that surrounds it.
        is_reference = (choice.engine or engine_of(choice.algorithm or "")) == "reference"
        self._helper_choice = Choice("reference" if is_reference else None)

        copies: list[Problem] = []
        if stage_outputs and 0 not in problem.shape:
            problem, copies = rewrites.stage_outputs(self, problem)
        for simple in simplified(problem):
            self.selection = self._build(simple, choice if simple.product else self._helper_choice)
        for copy in copies:
            self.solve(copy)

    def load(self) -> tuple[Launch, ...]:
        """Compile every step before any runs, so that a failure leaves the outputs untouched."""
        return tuple(step.load() for step in self.steps)

    def emit(self, step: Step) -> None:
        self.steps.append(step)

    def scratch(self, dtype: DType, shape: Sequence[int], row_alignment: int = 1) -> View:
        offset = -(-self.workspace_bytes // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
        row_bytes = -(-prod(shape[-1:]) * dtype.size // row_alignment) * row_alignment
        self.workspace_bytes = offset + prod(shape[:-1]) * row_bytes
        strides = dense_strides(shape, dtype.size, row_alignment)
        return View(WORKSPACE, dtype, tuple(shape), strides, offset, WORKSPACE_ALIGNMENT)

    def solve(self, problem: Problem) -> None:
        for simple in simplified(problem):
            self._build(simple, self._helper_choice)

    def copy(self, view: View, reason: str, dtype: DType | None = None, inner_axis: int = -1) -> View:
        self.copies.append(reason)
        return rewrites.copy(self, self._device, view, dtype or view.dtype, inner_axis)

    def unfuse(self, problem: Problem, reason: str) -> tuple[Problem, Problem]:
        self.unfused.append(reason)
        return rewrites.unfuse(self, problem)

    def _build(self, problem: Problem, choice: Choice) -> Selection:
        selection = select(problem, choice)
        _engines.load(engine_of(selection.algorithm.name)).build(problem, selection.algorithm, self)
        return selection
