"""The kernel for a short K, whose time is that of writing the result. It is compiled for one K.

A row of `a` stays in registers, and the result is written in order, straight from the epilogue.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from ...._core.problem import Problem, product_of
from ...._core.sizes import ceil_div, round_up
from ...._runtime.ir import Module, Value
from ...._runtime.pool import CallersRows, Work
from .. import grid, kernel
from ..codegen import terms
from ..codegen.convert import conversion_cycles, restore, storage
from ..codegen.runs import Access
from ..codegen.shuffles import deal
from ..codegen.terms import Terms, TermsSpec
from ..codegen.units import Unit
from ..elementwise import epilogue
from ..elementwise.epilogue import EpilogueSpec, EpilogueWriter
from ..isa import Isa, needs_many_streams, quickly_written_bytes
from ..kernel import L1_BYTES, CpuStep, Frame, unravel
from .tiny import plain_unit, terms_of_row

_MAX_K = 16
_MOST_ROWS_IN_PLACE = 4  # more repay a converted, aligned copy of b
_BYTES_OF_B = L1_BYTES // 2  # in a block


class ShortSpec(NamedTuple):
    isa: Isa
    unit: Unit  # as wide as the epilogue
    k: int
    a: Access
    b: Access
    has_dense_columns: bool  # whether each column of b follows the last in memory
    packs_b: bool
    terms: TermsSpec
    epilogue: EpilogueSpec

    def write(self) -> Module:
        module, unit = Module(), self.unit
        f, parameters, workspace, task = kernel.begin(module)
        blocks = grid.blocks(f, parameters, task)
        factors, code = Terms(parameters, self.terms), EpilogueWriter(f, self.epilogue, parameters)

        def packed(column: Value) -> list[Value]:
            first = workspace + column * (self.k * unit.b.size)
            return [first + k * unit.b_type.size for k in range(self.k)]

        for block in blocks:
            (term,) = factors.loop(block)
            if self.packs_b:
                for column, count in code.runs(block.columns):
                    read = self._rows_of_b(factors, term.b, column, count)
                    for address, row in zip(packed(column), read, strict=True):
                        address.store(row)
            corners = [
                view.at(*unravel(block.item, code.batch), block.row, block.column) for view in code.views
            ]
            for row in f.range(block.rows):
                a_row, starts = term.a + row * factors.a_row_stride, code.moved_down(corners, row)
                a = list(terms_of_row(self.isa, unit, self.a, a_row, factors.a_k_stride, self.k))
                for column, count in code.runs(block.columns):
                    if self.packs_b:
                        b = [address.load(unit.b_type) for address in packed(column)]
                    else:
                        b = self._rows_of_b(factors, term.b, column, count)
                    states = unit.zero(f)
                    for of_a, of_b in zip(a, b, strict=True):
                        states = [unit.step(sums, x, of_b) for sums, x in zip(states, of_a, strict=True)]
                    addresses = code.moved_across(starts, column)
                    code.store(
                        addresses, code.evaluate(addresses, [unit.total(states)], unit.width, count), count
                    )
        return module

    def _rows_of_b(self, factors: Terms, b: Value, column: Value, count: Value | None) -> list[Value]:
        dtype, width, step = self.b.dtype, self.unit.width, self.b.step(factors.b_column_stride)
        first, dense = b + column * step, Access(dtype, "contiguous")
        if self.has_dense_columns and (count is None or dense.is_maskable(self.isa)):
            run = dense.load(self.isa, first, 0, width * self.k, None if count is None else count * self.k)
            rows = deal(run, self.k, storage(dtype, 1).lanes)
        else:
            starts = (first + factors.b_k_stride * k for k in range(self.k))
            rows = [self.b.load(self.isa, start, step, width, count) for start in starts]
        return [restore(row, dtype, self.unit.b, self.isa) for row in rows]


class Short(NamedTuple):
    isa: Isa
    transposed: bool
    costs: grid.Costs
    cycles: float

    @property
    def name(self) -> str:
        return f"short{',transposed' * self.transposed}"

    def step(self, problem: Problem) -> CpuStep:
        problem = kernel.batched(problem.transposed() if self.transposed else problem)
        spec, frame = _spec(self.isa, problem), Frame(problem)
        width, limits = spec.unit.width, (problem.m, _most_columns(spec, problem))

        def divide(threads: int) -> Work:
            cut = grid.divide(problem.shape, threads, limits, (1, width), self.costs)
            words = [*cut.words, *terms.words(problem, frame), *epilogue.words(problem, frame)]
            room = round_up(cut.columns, width) * spec.k * spec.unit.b.size
            return Work(cut.tasks, words, room * spec.packs_b)

        rows = CallersRows(2, width) if self.transposed else CallersRows(1, 1)
        return CpuStep(f"cpu: kernel for a short K ({self.isa.name})", spec, frame, divide, self.cycles, rows)


def _spec(isa: Isa, problem: Problem) -> ShortSpec:
    product, code = product_of(problem), EpilogueSpec.of(isa, problem)
    unit, b = plain_unit(isa, problem), product.b[0]
    assert unit
    a_access, b_access = Access.of(product.a), Access.of(b)
    is_dense = b_access.spacing == "strided" and b.strides[-2:] == (b.dtype.size, product.k * b.dtype.size)
    packs_b = problem.m > (_MOST_ROWS_IN_PLACE if b_access.spacing == "contiguous" else 1)
    unit = unit._replace(width=code.lanes)
    return ShortSpec(isa, unit, product.k, a_access, b_access, is_dense, packs_b, TermsSpec.of(problem), code)


def _most_columns(spec: ShortSpec, problem: Problem) -> int:
    return problem.n if problem.m == 1 else _BYTES_OF_B // (spec.k * spec.unit.b.size)


def candidates(isa: Isa, problem: Problem) -> Iterator[Short]:
    unit, k = plain_unit(isa, problem), product_of(problem).k
    if unit is None or k * unit.states > min(_MAX_K, isa.registers - 4):
        return
    down, right = map(abs, problem.outputs[0].view.strides[-2:])
    transposed = problem.n == 1 or (problem.m > 1 and down < right)
    problem = problem.transposed() if transposed else problem
    spec = _spec(isa, problem)
    vectors = round_up(problem.n, spec.unit.width) / unit.width  # in a row
    reading = conversion_cycles(spec.b.dtype, unit.b) + 0.5
    if spec.b.spacing == "strided":
        reading += 0.75 * min(k, unit.width) if spec.has_dense_columns else 1.5 * unit.width
    vector = k * (unit.cycles + reading * (not spec.packs_b))
    vector += spec.epilogue.cycles * unit.width / 6 + 2 * (unit.states - 1)
    written = sum(output.view.stored_bytes for output in problem.outputs)
    # It writes one stream to memory, where the blocked kernel writes one for each row of a tile.
    if needs_many_streams() and written > quickly_written_bytes() and vectors > 8:
        vector += 0.3 * written / prod(problem.shape) * unit.width
    row = 3 + k * unit.states * (0.3 + 2 * (spec.a.dtype is not unit.a))
    column = k * reading * spec.packs_b
    block = 120 + 30 * k * (spec.b.spacing == "strided")
    costs = grid.Costs(vector * vectors / problem.n, row, column * vectors / problem.n, block)
    across = ceil_div(problem.n, _most_columns(spec, problem))
    cycles = prod(problem.batch) * (costs.of(problem.m, problem.n) + (across - 1) * row * problem.m)
    yield Short(isa, transposed, costs, cycles)
