"""Maps with reductions: one pass for each, in an order that only the shape decides."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from ...._core.dtypes import DType
from ...._core.graph import passthrough
from ...._core.problem import Output, Problem, Reduction
from ...._core.protocols import Schedule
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
from .render import maximum

_MAX_PARTIALS = 2048  # running results that a task keeps
_LONG_ROW = 256


class ReductionSpec(NamedTuple):
    """The problem's axes are (*kept, *reduced, last), and the last may be either."""

    epilogue: EpilogueSpec
    reduce: Reduction
    kept: int
    reduces_last: bool

    @property
    def isa(self) -> Isa:
        return self.epilogue.isa

    @property
    def dtype(self) -> DType:
        return self.epilogue.graph.nodes[self.epilogue.graph.results[0]].dtype

    @property
    def combine(self) -> Callable[[Value, Value], Value]:
        if self.dtype.kind == "bool":
            return operator.or_
        return operator.add if self.reduce == "sum" else maximum

    @property
    def identity(self) -> float:
        if self.reduce == "sum" or self.dtype.kind == "bool":
            return 0
        return -math.inf if self.dtype.kind == "float" else self.dtype.limits[0]

    def write(self) -> Module:
        module = Module()
        f, parameters, _, task = kernel.begin(module)
        blocks = grid.blocks(f, parameters, task)
        rows, m, period = parameters.words(3)
        code = EpilogueWriter(f, self.epilogue, parameters)
        sizes, lanes, dtype = [*code.batch, m], self.epilogue.lanes, self.dtype
        identity = f.constant(arithmetic(dtype)[lanes], self.identity)
        partials = f.stack(_MAX_PARTIALS * dtype.size)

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
                    keep(column & period - 1, self.combine(read(column & period - 1), value))
            starts = code.moved_across([view.at(*kept) for view in code.views], block.column)
            if self.reduces_last:
                total = Variable(read(f.index(0)))
                for column in f.range(lanes, used, lanes):
                    total.value = self.combine(total.value, read(column))
                code.store(starts, [fold(total.value, self.combine)])
            else:
                for column, count in code.runs(block.columns):
                    code.store(code.moved_across(starts, column), [read(column)], count)
        return module


def build(isa: Isa, problem: Problem, schedule: Schedule) -> None:
    """The reductions go first: another output may overwrite an operand."""
    plain = [index for index, output in enumerate(problem.outputs) if not output.reduce]
    for index in range(len(problem.outputs)):
        if index not in plain:
            _reduce(isa, _only(problem, [index]), schedule)
    if plain:
        schedule.emit(maps.step(isa, _only(problem, plain)))


def _only(problem: Problem, outputs: list[int]) -> Problem:
    graph = problem.graph.rewritten(lambda node: node, [problem.graph.results[index] for index in outputs])
    return problem._replace(graph=graph, outputs=tuple(problem.outputs[index] for index in outputs))


def _reduce(isa: Isa, problem: Problem, schedule: Schedule) -> None:
    (output,) = problem.outputs
    reduced = [size > 1 and not stride for size, stride in output.view.axes]
    if reduced[-1] and any(reduced[:-1]) and problem.n >= _LONG_ROW:
        # Each row first: threads can share those, and the chains of sums are shorter.
        dtype = problem.graph.nodes[problem.graph.results[0]].dtype
        of_rows = schedule.scratch(dtype, (*problem.shape[:-1], 1))
        by_row = Output(of_rows.broadcast(problem.shape), output.reduce)
        schedule.emit(_step(isa, problem._replace(outputs=(by_row,))))
        rest = Output(output.view.sliced(-1, 0, 1), output.reduce)
        problem = Problem(
            problem.device, of_rows.shape, None, passthrough("operand", [dtype]), (of_rows,), (rest,)
        )
        problem = problem.transposed()
    schedule.emit(_step(isa, problem))


def _step(isa: Isa, problem: Problem) -> CpuStep:
    (output,) = problem.outputs
    assert output.reduce
    *leading, reduces_last = (size > 1 and not stride for size, stride in output.view.axes)
    axes = [axis for axis in range(len(leading)) if problem.shape[axis] > 1]
    kept, reduced = ([axis for axis in axes if leading[axis] is wanted] for wanted in (False, True))

    def arranged(view: View) -> View:
        groups = ([view.axes[axis] for axis in group] or [(1, 0)] for group in (kept, reduced))
        return view.with_axes([*(axis for group in groups for axis in group), view.axes[-1]])

    problem, kept_rank = problem.with_views(arranged), max(len(kept), 1)
    spec = ReductionSpec(EpilogueSpec.of(isa, problem), output.reduce, kept_rank, reduces_last)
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

    return CpuStep(f"cpu: {output.reduce} kernel ({isa.name})", spec, frame, divide, total)
