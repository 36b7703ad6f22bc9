"""Maps with reductions: one pass for each, in an order that only the shape decides."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...._core.dtypes import DType
from ...._core.problem import Axes, Problem
from ...._core.protocols import Schedule
from ...._core.reducers import Reducer
from ...._core.view import View
from ...._runtime.ir import I32, Module, Value, Variable
from ...._runtime.pool import Work
from .. import grid, kernel
from ..codegen.convert import arithmetic, decode, encode, storage
from ..codegen.shuffles import fold
from ..isa import Isa
from ..kernel import CpuStep, Frame, unravel
from . import epilogue, maps
from .epilogue import EpilogueSpec, EpilogueWriter
from .render import render

_MAX_PARTIALS = 2048  # running results that a task keeps
_LONG_ROW = 256


class ReductionSpec(NamedTuple):
    """The problem's axes are (*kept, *reduced, last), and the last may be either."""

    epilogue: EpilogueSpec
    reducer: Reducer
    kept: int
    reduces_last: bool

    @property
    def isa(self) -> Isa:
        return self.epilogue.isa

    @property
    def dtype(self) -> DType:
        return self.epilogue.graph.nodes[self.epilogue.graph.results[0]].dtype

    def write(self) -> Module:
        module = Module()
        f, parameters, _, task = kernel.begin(module)
        blocks = grid.blocks(f, parameters, task)
        rows, m, period = parameters.words(3)
        code = EpilogueWriter(f, self.epilogue, parameters)
        sizes, lanes, dtype = [*code.batch, m], self.epilogue.lanes, self.dtype
        identity = f.constant(arithmetic(dtype)[lanes], self.reducer.start(dtype).constant)
        partials = f.stack(_MAX_PARTIALS * dtype.size)

        def combine(state: Value, value: Value) -> Value:
            return render(f, self.reducer.combine(dtype), lanes, {"operand": [state, value]})[0]

        def read(column: Value) -> Value:
            # Frozen, or LLVM would turn keeping a maximum into a masked store, which is slow on AMD.
            stored = (partials + column * dtype.size).load(storage(dtype, lanes)).frozen()
            return decode(stored, dtype, self.isa)

        def keep(column: Value, value: Value) -> None:
            (partials + column * dtype.size).store(encode(value, dtype, self.isa))

        for block in blocks:
            kept, used = unravel(block.item, sizes[: self.kept]), block.columns.at_most(period)
            for column in f.range(0, used, lanes):
                keep(column, identity)
            for row in f.range(rows):
                index = [*kept, *unravel(row, sizes[self.kept :]), block.column]
                starts = [view.at(*index) for view in code.views]
                for column, count in code.runs(block.columns):
                    (value,) = code.evaluate(code.moved_across(starts, column), (), lanes, count)
                    if count is not None:
                        value = (f.vector(I32, range(lanes)) < count.to(I32)).where(value, identity)
                    keep(column & period - 1, combine(read(column & period - 1), value))
            starts = code.moved_across([view.at(*kept) for view in code.views], block.column)
            if self.reduces_last:
                total = Variable(read(f.index(0)))
                for column in f.range(lanes, used, lanes):
                    total.value = combine(total.value, read(column))
                code.store(starts, [fold(total.value, combine)])
            else:
                for column, count in code.runs(block.columns):
                    code.store(code.moved_across(starts, column), [read(column)], count)
        return module


def build(isa: Isa, problem: Problem, schedule: Schedule) -> None:
    """The reductions go first: another output may overwrite an operand."""
    plain = [index for index, output in enumerate(problem.outputs) if not output.reducer]
    for index in range(len(problem.outputs)):
        if index not in plain:
            _reduce(isa, problem.with_outputs([index]), schedule)
    if plain:
        schedule.emit(maps.step(isa, problem.with_outputs(plain)))


def _reduce(isa: Isa, problem: Problem, schedule: Schedule) -> None:
    (output,) = problem.outputs
    reduced = [size > 1 and not stride for size, stride in output.view.axes]
    if reduced[-1] and any(reduced[:-1]) and problem.n >= _LONG_ROW:
        # Each row first: threads can share those, and the chains of sums are shorter.
        of_rows = schedule.scratch(problem.result_types[0], (*problem.shape[:-1], 1))
        by_row = output._replace(view=of_rows.broadcast(problem.shape))
        schedule.emit(_step(isa, problem._replace(outputs=(by_row,))))
        problem = schedule.second_pass(problem, [of_rows], [output]).transposed()
    schedule.emit(_step(isa, problem))


def _step(isa: Isa, problem: Problem) -> CpuStep:
    (output,) = problem.outputs
    assert output.reducer
    *leading, reduces_last = (size > 1 and not stride for size, stride in output.view.axes)
    axes = [axis for axis in range(len(leading)) if problem.shape[axis] > 1]
    kept, reduced = ([axis for axis in axes if leading[axis] is wanted] for wanted in (False, True))

    def arranged(view: View, _: Axes) -> View:
        groups = ([view.axes[axis] for axis in group] or [(1, 0)] for group in (kept, reduced))
        return view.with_axes([*(axis for group in groups for axis in group), view.axes[-1]])

    problem, kept_rank = problem.map_views(arranged), max(len(kept), 1)
    spec = ReductionSpec(EpilogueSpec.of(isa, problem), output.reducer, kept_rank, reduces_last)
    frame, total = Frame(problem), maps.cycles(isa, problem)
    shape, rows = (*problem.shape[:kept_rank], 1, problem.n), math.prod(problem.shape[kept_rank:-1])
    limit, multiple, period = _MAX_PARTIALS, 64, _MAX_PARTIALS
    if reduces_last:  # columns `period` apart share a running result; this many keeps every chain short
        limit = multiple = problem.n
        period = min(
            period, spec.epilogue.lanes << (rows * problem.n // spec.epilogue.lanes).bit_length() // 2
        )

    def divide(threads: int) -> Work:
        cut = grid.divide(shape, threads, (1, limit), (1, multiple), grid.Costs(total / math.prod(shape)))
        return Work(cut.tasks, [*cut.words, rows, problem.m, period, *epilogue.words(problem, frame)])

    return CpuStep(f"cpu: {output.reducer.name} kernel ({isa.name})", spec, frame, divide, total)
