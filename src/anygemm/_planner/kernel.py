"""Lays out the steps and the workspace that solve a problem."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

from .. import _engines
from .._core.dtypes import DType
from .._core.errors import CompileError, UnsupportedError
from .._core.problem import Problem
from .._core.protocols import Launch, Step
from .._core.sizes import round_up
from .._core.view import WORKSPACE, WORKSPACE_ALIGNMENT, View, dense_strides
from .._runtime import cache
from . import groups, rewrites
from .host_groups import GroupLoop, typical_group
from .select import NOTHING, Choice, Selection, engine_of, select
from .simplify import simplified


class Kernel:
    """The steps for one problem. While it is being built, it is the engines' `Schedule`."""

    def __init__(self, problem: Problem, choice: Choice, stage_outputs: bool = False) -> None:
        self.steps: list[Step] = []
        self.authors: list[str] = []  # the algorithm that emitted each step
        self.workspace_bytes = 0
        self.copies: list[str] = []
        self.unfused: list[str] = []
        self.selection: Selection | None = None  # None when there is nothing to compute
        self._device = problem.device
        self._author = NOTHING
        # A named engine is meant for the product. Only the reference also does all that surrounds it.
        self._helper_choice = Choice(
            "reference" if choice.named_engine == "reference" else None, failed=choice.failed
        )

        copies: list[Problem] = []
        if stage_outputs and 0 not in problem.shape:
            problem, copies = rewrites.stage_outputs(self, problem)
        cases = [simple for case in self._cases(problem) for simple in simplified(case)]
        first = next((simple for simple in cases if simple.product), cases[0] if cases else None)
        for simple in cases:
            if simple is first:
                self.selection = self._build(simple, choice if simple.product else self._helper_choice)
            else:  # the algorithms on offer are those of the first, and may not suit another part of b
                is_a_part = simple.product and first and first.product and simple.product.a == first.product.a
                self._build(simple, choice._replace(is_strict=False) if is_a_part else self._helper_choice)
        for copy in copies:
            self.solve(copy)

    def load(self) -> tuple[Launch, ...]:
        """Compile every step before any runs, so that a failure leaves the outputs untouched."""
        return tuple(step.load() for step in self.steps)

    def emit(self, step: Step) -> None:
        self.steps.append(step)
        self.authors.append(self._author)

    def scratch(self, dtype: DType, shape: Sequence[int], row_alignment: int = 1) -> View:
        offset = round_up(self.workspace_bytes, WORKSPACE_ALIGNMENT)
        row_bytes = round_up(prod(shape[-1:]) * dtype.size, row_alignment)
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

    def _with_like_parts(self, problem: Problem) -> Problem:
        """Engines read every part of b as they do the first, but an epilogue may cut it in two ways."""
        product = problem.product
        if product is None or 0 in product.a.shape or len({part.strides for part in product.b}) == 1:
            return problem
        reason = "a part of b is gathered, as the epilogue takes its columns at different spacings"
        parts = tuple(self.copy(part, reason, inner_axis=-2) for part in product.b)
        return problem._replace(product=product._replace(b=parts))

    def _cases(self, problem: Problem) -> list[Problem]:
        problem = self._with_like_parts(problem)
        if problem.groups is None:
            return [problem]
        if problem.product and problem.product.panels:
            raise UnsupportedError("groups cannot divide packed panels")
        if problem.reduces:
            self.unfused.append("a grouped product reduces in a pass of its own")
        return groups.plain_cases(self, problem)

    def _build(self, problem: Problem, choice: Choice) -> Selection:
        if problem.groups and problem.device.kind == "cpu":
            self.emit(GroupLoop(problem, partial(_loaded, choice._replace(is_strict=False))))
            return select(simplified(typical_group(problem))[0], choice)
        selection = select(problem, choice)
        outer, self._author = self._author, selection.algorithm.name
        _engines.load(engine_of(self._author)).build(problem, selection.algorithm, self)
        self._author = outer
        return selection


def loaded_kernel(
    problem: Problem, choice: Choice, stage_outputs: bool = False
) -> tuple[Kernel, tuple[Launch, ...]]:
    """A step may learn only as it loads that it cannot run. Then the problem is planned again without it."""
    kernel, errors = Kernel(problem, choice, stage_outputs), []
    while True:
        launches = []
        try:
            for step in kernel.steps:
                launches.append(step.load())
            break
        except (UnsupportedError, CompileError) as error:
            author = kernel.authors[len(launches)]
            # A missing library stops its whole engine, and a failed compile only one algorithm.
            culprit = author if isinstance(error, CompileError) else engine_of(author)
            # The kernel for another M may compile, and a stand-in would sum in another order.
            breaks_invariance = problem.invariant and isinstance(error, CompileError)
            if author == choice.algorithm or breaks_invariance or culprit in dict(choice.failed):
                raise
            errors.append(error)
            choice = choice._replace(failed=(*choice.failed, (culprit, str(error))))
        try:
            kernel = Kernel(problem, choice, stage_outputs)
        except UnsupportedError:
            raise errors[0] from errors[0].__cause__  # nothing is left, and the first failure says why
    for failure in errors:
        if isinstance(failure, CompileError):
            cache.warn(f"another algorithm runs in place of one that failed to compile: {failure}")
    return kernel, tuple(launches)


def _loaded(choice: Choice, problem: Problem) -> tuple[tuple[Launch, ...], int]:
    kernel = Kernel(problem, choice)
    return kernel.load(), kernel.workspace_bytes
