"""Maps with reductions: one pass for each, in an order that only the shape decides."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...._core.axes import axes_of, unit_axis, with_axes
from ...._core.problem import Problem
from ...._core.protocols import Schedule
from ...._core.reducers import Reducer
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

    def write(self) -> Module:
        module = Module()
        f, parameters, _, task = kernel.begin(module)
        blocks = grid.blocks(f, parameters, task)
        rows, m, period = parameters.words(3)
        code = EpilogueWriter(f, self.epilogue, parameters)
        sizes, lanes, graph = [*code.batch, m], self.epilogue.lanes, self.epilogue.graph
        dtype = graph.nodes[graph.results[0]].dtype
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
    for index, output in enumerate(problem.outputs):
        if output.reducer:
            _reduce(isa, problem.with_outputs([index]), schedule)
    if plain:
        schedule.emit(maps.step(isa, problem.with_outputs(plain)))


def _reduce(isa: Isa, problem: Problem, schedule: Schedule) -> None:
    (output,) = problem.outputs
    if len(output.reduced_axes) > 1 and not output.view.strides[-1] and problem.n >= _LONG_ROW:
        # Each row first: threads can share those, and the chains of sums are shorter.
        of_rows = schedule.scratch(problem.result_types[0], (*problem.shape[:-1], 1))
        by_row = output._replace(view=of_rows.broadcast(problem.shape))
        schedule.emit(_step(isa, problem._replace(outputs=(by_row,))))
        problem = schedule.second_pass(problem, [of_rows], [output]).transposed()
    schedule.emit(_step(isa, problem))


def _step(isa: Isa, problem: Problem) -> CpuStep:
    (output,) = problem.outputs
    assert output.reducer
    leading = axes_of(problem)
    last = leading.pop() if problem.n > 1 else unit_axis(problem)
    reduces_last = last.size > 1 and not last.strides[-1]
    kept = [axis for axis in leading if axis.strides[-1]] or [unit_axis(problem)]
    reduced = [axis for axis in leading if not axis.strides[-1]] or [unit_axis(problem)]
    problem, kept_rank = with_axes(problem, [*kept, *reduced, last]), len(kept)
    spec = ReductionSpec(EpilogueSpec.of(isa, problem), output.reducer, kept_rank, reduces_last)
    frame, total = Frame(problem), maps.cycles(isa, problem)
    shape, rows = (*problem.shape[:kept_rank], 1, problem.n), math.prod(problem.shape[kept_rank:-1])
    limit, multiple, period = _MAX_PARTIALS, 64, _MAX_PARTIALS
    if reduces_last:  # columns `period` apart share a running result; this many keeps every chain short
        limit = multiple = problem.n
        lanes = spec.epilogue.lanes
        period = min(period, lanes << (rows * problem.n // lanes).bit_length() // 2)

    def divide(threads: int) -> Work:
        cut = grid.divide(shape, threads, (1, limit), (1, multiple), grid.Costs(total / math.prod(shape)))
        return Work(cut.tasks, [*cut.words, rows, problem.m, period, *epilogue.words(problem, frame)])

    return CpuStep(f"cpu: {output.reducer.name} kernel ({isa.name})", spec, frame, divide, total)
