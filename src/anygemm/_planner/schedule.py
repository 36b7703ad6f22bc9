"""Lays out the steps and the workspace that solve a problem."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from .. import _engines
from .._core.blocks import Blocks
from .._core.dtypes import DType
from .._core.errors import CompileError, UnsupportedError
from .._core.problem import Output, Problem, product_of
from .._core.protocols import Algorithm, Copy, Launch, Resizable, Resizer, Step
from .._core.rankings import Merge
from .._core.sizes import round_up
from .._core.view import WORKSPACE_ALIGNMENT, View, in_workspace
from .._runtime import cache
from . import ranges
from .rewrites import (
    bands,
    compose,
    counting,
    decode,
    groups,
    materialise,
    rankings,
    reduce,
    rows_from_panels,
    split_k,
    staging,
    unfuse,
)
from .rewrites.host_groups import GroupLoop, typical_group
from .rewrites.simplify import simplified
from .select import NOTHING, Choice, Selection, engine_of, select


class Schedule:
    """The steps for one problem. It implements the protocol of the same name, which is what engines see."""

    second_pass = staticmethod(reduce.second_pass)

    def __init__(self, problem: Problem, choice: Choice, stage_outputs: bool = False) -> None:
        self.steps: list[Step] = []
        self.authored: list[tuple[Step, str]] = []  # each step, those in loops too, and its algorithm
        self.workspace_bytes = 0
        self.copies: list[str] = []  # the reason for each
        self.unfused: list[str] = []
        self.selection: Selection | None = None  # None when there is nothing to compute
        self._device, self._author, self._used_bytes = problem.device, NOTHING, 0
        # A named engine is meant for the product. Only the reference also does all that surrounds it.
        engine = "reference" if choice.named_engine == "reference" else None
        self._helper_choice = Choice(engine, failed=choice.failed)

        problem = counting.with_counts(self, problem, self._count)
        problem, finishes = rankings.with_states(self, problem, self._merge)
        copies: list[Problem] = []
        if stage_outputs and 0 not in problem.shape:
            problem, copies = staging.staged(self, problem)
        self._solve_call(choice, problem)
        for copy in copies:
            self.solve(copy)
        for finish in finishes:
            finish()

    def load(self) -> tuple[Launch, ...]:
        """Compile every step before any runs, so that a failure leaves the outputs untouched."""
        return tuple(step.load() for step in self.steps)

    def emit(self, step: Step) -> None:
        self.steps.append(step)
        self.authored.append((step, self._author))

    def scratch(self, dtype: DType, shape: Sequence[int], row_alignment: int = 1) -> View:
        offset = round_up(self._used_bytes, WORKSPACE_ALIGNMENT)
        row_bytes = round_up(prod(shape[-1:]) * dtype.size, row_alignment)
        self._used_bytes = offset + prod(shape[:-1]) * row_bytes
        self.workspace_bytes = max(self.workspace_bytes, self._used_bytes)
        return in_workspace(dtype, shape, row_alignment, offset)

    def solve(self, problem: Problem) -> None:
        for simple in simplified(problem):
            self._build(simple, self._helper_choice)

    def copy(self, view: View, how: Copy) -> View:
        self.copies.append(how.reason)
        return materialise.copy(self, self._device, view, how)

    def merge_candidates(self, problem: Problem, output: Output, values: View, positions: View) -> None:
        self._merge(rankings.merge_of(problem, output, values, positions))

    def steps_of(self, work: Callable[[], None]) -> list[Step]:
        start, used = len(self.steps), self._used_bytes
        work()
        steps, self._used_bytes = self.steps[start:], used
        del self.steps[start:]
        return steps

    def _general_engine(self) -> Any:
        named = self._helper_choice.engine
        return _engines.load(named) if named else _engines.for_single_steps(self._device.kind)

    def _merge(self, merge: Merge) -> None:
        for each in rankings.in_stretches(self, merge, self._count):
            self.emit(self._general_engine().merging_step(each))

    def _count(self, target: View) -> None:
        on_a_gpu = getattr(self._general_engine(), "counting_step", None)
        self.emit(on_a_gpu(self._device, target) if on_a_gpu else counting.OnTheHost(target))

    def _solve_call(self, choice: Choice, problem: Problem) -> None:
        """The rewrites that every engine needs, and then the caller's choice of one."""
        if problem.is_contraction and choice.named_engine != "reference":
            from .rewrites import contract  # not at the top, where it would slow `import anygemm`

            if contraction := contract.contraction_of(problem):
                untuned = self._helper_choice._replace(is_tuned=False)
                multiply = partial(self._solve_matrices, choice)
                may_be_a_map = not choice.named_engine or (choice.algorithm or "").endswith(":map")
                contract.run(self, contraction, untuned, multiply, may_be_a_map, self.copies)
                return
        self._solve_matrices(choice, problem)

    def _solve_matrices(self, choice: Choice, problem: Problem) -> None:
        problem = decode.with_a_permuted(self, problem)
        must_decode = isinstance(problem.encoding, Blocks) and not _runs_quantised(problem, choice)
        problem = rows_from_panels.with_plain_codes(self, problem) if must_decode else problem
        if (
            cut := (must_decode and decode.cut(problem))
            or materialise.prologue_cut(problem)
            or groups.cut(problem)
        ):
            bands.run(self, problem, cut, partial(self._solve_call, choice))
            return
        if must_decode:
            self.copies.append("b is decoded, as no engine multiplies its codes in this problem")
            problem = decode.with_b_decoded(self, problem)
        problem = materialise.with_like_parts(self, materialise.with_prologues_applied(self, problem))
        self.unfused += filter(None, [groups.why_unfused(problem)])
        cases = [simple for case in groups.plain_cases(self, problem) for simple in simplified(case)]
        first = next((simple for simple in cases if simple.product), cases[0] if cases else None)
        for simple in cases:
            is_the_callers = simple.product and first and simple.factors[0] == first.factors[0]
            # The algorithms on offer are those of the first, and may not suit another part or band.
            own = choice if self.selection is None else choice._replace(is_strict=False)
            selection = self._build(simple, own if is_the_callers else self._helper_choice)
            if simple is first and self.selection is None:
                self.selection = selection

    def _build(self, problem: Problem, choice: Choice) -> Selection:
        if problem.groups and problem.device.kind == "cpu":
            self.emit(GroupLoop(problem, partial(_group_loader, choice._replace(is_strict=False))))
            if not problem.encoding:
                return select(simplified(typical_group(problem))[0], choice)
            typical = Schedule(typical_group(problem), choice).selection  # it may be decoded first
            assert typical
            return typical
        if problem.is_symmetric and choice.named_engine != "reference":
            return self._build_symmetric(problem, choice)
        selection = select(problem, choice)
        self._run(problem, selection.algorithm)
        return selection

    def _build_symmetric(self, problem: Problem, choice: Choice) -> Selection:
        from .rewrites import symmetric  # not at the top, where it would slow `import anygemm`

        selection = select(problem, choice, symmetric.amended)
        if isinstance(triangle := selection.algorithm.config, symmetric.Triangle):
            for piece in triangle.pieces:  # each reuses the workspace of the one before
                steps = self.steps_of(partial(symmetric.run, self, piece, self._solve_band, self._count))
                self.steps += steps
                self.unfused += [symmetric.UNFUSED] * (piece.stores_sums and not problem.graph.is_identity)
        else:
            self._run(problem, selection.algorithm)
        return selection

    def _run(self, problem: Problem, algorithm: Algorithm) -> None:
        """Does for an algorithm whatever its engine does not fuse."""
        outer, self._author = self._author, algorithm.name
        engine, needs = _engines.load(engine_of(algorithm.name)), algorithm.needs
        problem = problem.transposed() if needs.transposed else problem
        problem = materialise.with_copies(self, problem, needs.copies) if needs.copies else problem
        reason = unfuse.reason(problem, engine.FUSES, needs)
        stored_bytes = needs.partial_bytes + (
            unfuse.bytes_of_sums(problem) if reason and not needs.sums_in else 0
        )
        lacks_a_reducer = unfuse.lacks_a_reducer(problem, engine.FUSES)
        stored_bytes += compose.stored_bytes(problem) if reason or lacks_a_reducer else 0

        def build(product: Problem) -> None:
            engine.build(product, algorithm, self)

        multiply = partial(split_k.run, self, split=needs.split, multiply=build) if needs.split else build
        if problem.product and lacks_a_reducer and engine.FUSES.reducers and not needs.unfused:
            # The algorithm was made for the whole epilogue, so the bare product needs its own.
            multiply = partial(self._solve_band, algorithm.name)
        if cut := bands.cut(problem, stored_bytes):
            bands.run(self, problem, cut, partial(self._solve_band, algorithm.name))
        elif reason:
            self.unfused.append(reason)
            bare, rest = unfuse.in_two(self, problem, needs.sums_in)
            for part in unfuse.within_limit(bare, engine.FUSES.parts):
                multiply(part)
            self.solve(rest)
        elif problem.product is None and lacks_a_reducer and compose.positions(problem):
            compose.run(self, problem, self._merge)
        else:
            multiply(problem)
        self._author = outer

    def _solve_band(self, algorithm: str, band: Problem) -> None:
        """Solve a band by the whole problem's algorithm if that suits it, and else by its engine's best."""
        (simple,) = simplified(band)
        try:
            selection = select(simple, self._helper_choice._replace(algorithm=algorithm, is_strict=False))
        except UnsupportedError:
            selection = select(simple, self._helper_choice)
        self._run(simple, selection.algorithm)


def _runs_quantised(problem: Problem, choice: Choice) -> bool:
    """Whether an engine takes b as it is. The CPU's groups are products of their own, and each decides."""
    if len({part.view.strides for part in problem.factors[1:]}) > 1:
        return False
    if problem.groups and (problem.device.kind == "cpu" or 0 in (*problem.shape, product_of(problem).k)):
        return problem.groups.axis == "rows"
    if groups.has_too_many_parts(problem):  # engines would get each part alone, and might decline it
        return False
    try:
        for simple in simplified(problem):
            if simple.product:
                select(simple, choice)
    except UnsupportedError:
        return False
    return True


class Loaded(NamedTuple):
    schedule: Schedule
    launches: tuple[Launch, ...]
    resize: Resizer | None = None  # gives the one launch for any other M of the range, if it has one


def loaded_schedule(problem: Problem, choice: Choice, stage_outputs: bool = False) -> Loaded:
    """Plan and compile a problem: for its whole range of M if every step can serve that, or for M alone."""
    simple = None if stage_outputs or not choice.uses_ranges else ranges.as_one_matrix(problem)
    schedule = None
    if simple:
        top = ranges.top_of(simple.m, simple.device.kind == "cpu")
        with contextlib.suppress(UnsupportedError, CompileError):  # M itself may fare better
            of_range = Schedule(simple.band(-2, 0, top), choice)
            schedule = of_range if top == simple.m else None
            steps = [step for step in of_range.steps if isinstance(step, Resizable) and step.can_drop_rows]
            if len(steps) == len(of_range.steps):
                resize = ranges.in_turn([step.load_resizer() for step in steps])
                return Loaded(of_range, (resize(simple.m),), resize)
    elif problem.grouped_axis == "rows" and problem.m > 1 and not stage_outputs:
        schedule = Schedule(problem, choice)
        if len(schedule.steps) == 1 and isinstance(loop := schedule.steps[0], GroupLoop):
            resize = loop.load_resizer()
            return Loaded(schedule, (resize(problem.m),), resize)
    return _with_fallbacks(
        schedule or Schedule(problem, choice, stage_outputs), problem, choice, stage_outputs
    )


def _with_fallbacks(schedule: Schedule, problem: Problem, choice: Choice, stage_outputs: bool) -> Loaded:
    """Load a schedule. If a step then turns out unable to run, plan the problem again without it."""
    errors = []
    while True:
        try:
            launches = schedule.load()
            break
        except (UnsupportedError, CompileError) as error:
            author = next((author for step, author in schedule.authored if _fails(step)), None)
            if author is None:
                raise
            # A missing library stops its whole engine, and a failed compile only one algorithm.
            culprit = author if isinstance(error, CompileError) else engine_of(author)
            # The kernel for another M may compile, and a stand-in would sum in another order.
            breaks_invariance = problem.invariant and isinstance(error, CompileError)
            if author == choice.algorithm or breaks_invariance or culprit in dict(choice.failed):
                raise
            errors.append(error)
            choice = choice._replace(failed=(*choice.failed, (culprit, str(error))))
        try:
            schedule = Schedule(problem, choice, stage_outputs)
        except UnsupportedError:
            raise errors[0] from errors[0].__cause__  # nothing is left, and the first failure says why
    for failure in errors:
        if isinstance(failure, CompileError):
            cache.warn(f"another algorithm runs in place of one that failed to compile: {failure}")
    return Loaded(schedule, launches)


def _fails(step: Step) -> bool:
    try:
        step.load()
    except (UnsupportedError, CompileError):
        return True
    return False


def _group_loader(choice: Choice, problem: Problem) -> tuple[tuple[Launch, ...], int, Resizer | None]:
    schedule, launches, resize = loaded_schedule(problem, choice)
    return launches, schedule.workspace_bytes, resize
