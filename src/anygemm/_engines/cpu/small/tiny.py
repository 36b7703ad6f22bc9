"""The kernel for matrices so small that b fits in registers. It is compiled for one N and K."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from ...._core.problem import Problem, product_of
from ...._core.sizes import ceil_div
from ...._runtime.ir import Module, Value
from ...._runtime.pool import CallersRows, Work
from .. import grid, kernel
from ..codegen import terms, units
from ..codegen.convert import restore, storage
from ..codegen.runs import Access
from ..codegen.terms import Terms, TermsSpec
from ..codegen.units import Unit
from ..elementwise import epilogue
from ..elementwise.epilogue import EpilogueSpec, EpilogueWriter
from ..isa import Isa
from ..kernel import LINE, CpuStep, Frame, unravel

_MAX_SIZE = 16
_PREFETCH_BYTES = 2048  # a batch is usually dense, and the hardware's prefetch stops at each page


class TinySpec(NamedTuple):
    isa: Isa
    unit: Unit
    n: int
    k: int
    a: Access
    b: Access
    terms: TermsSpec
    epilogue: EpilogueSpec

    def write(self) -> Module:
        module = Module()
        f, parameters, _, task = kernel.begin(module)
        blocks = grid.blocks(f, parameters, task)
        factors, code = Terms(parameters, self.terms), EpilogueWriter(f, self.epilogue, parameters)
        isa, unit = self.isa, self.unit._replace(width=self.n)
        b_step = self.b.step(factors.b_column_stride)
        for block in blocks:
            (term,) = factors.loop(block)
            stored = [
                self.b.load(isa, term.b + factors.b_k_stride * k, b_step, self.n) for k in range(self.k)
            ]
            b = [restore(row, self.b.dtype, unit.b, isa) for row in stored]
            for line in range(0, self.n * self.k * self.b.dtype.size, LINE):
                (term.b + _PREFETCH_BYTES + line).prefetch()
            corners = [view.at(*unravel(block.item, code.batch), block.row) for view in code.views]
            for row in f.range(block.rows):
                states, a_row = unit.zero(f), term.a + row * factors.a_row_stride
                a = terms_of_row(isa, unit, self.a, a_row, factors.a_k_stride, self.k)
                for of_a, of_b in zip(a, b, strict=True):
                    states = [unit.step(sums, x, of_b) for sums, x in zip(states, of_a, strict=True)]
                addresses = code.moved_down(corners, row)
                for address in (a_row, addresses[-1]):
                    (address + _PREFETCH_BYTES).prefetch()
                code.store(addresses, code.evaluate(addresses, [unit.total(states)], self.n))
        return module


class Tiny(NamedTuple):
    isa: Isa
    unit: Unit
    costs: grid.Costs
    cycles: float

    @property
    def name(self) -> str:
        return "tiny"

    def step(self, problem: Problem) -> CpuStep:
        problem = kernel.batched(problem)
        product, frame = product_of(problem), Frame(problem)
        accesses = Access.of(product.a), Access.of(product.b[0])
        code = TermsSpec.of(problem), EpilogueSpec.of(self.isa, problem)

        def divide(threads: int) -> Work:
            cut = grid.divide(problem.shape, threads, (problem.m, problem.n), (1, problem.n), self.costs)
            return Work(
                cut.tasks, [*cut.words, *terms.words(problem, frame), *epilogue.words(problem, frame)]
            )

        spec = TinySpec(self.isa, self.unit, problem.n, product.k, *accesses, *code)
        description = f"cpu: kernel for tiny matrices ({self.isa.name})"
        return CpuStep(description, spec, frame, divide, self.cycles, CallersRows(1, 1))


def terms_of_row(
    isa: Isa, unit: Unit, a: Access, row: Value, stride: Value, count: int
) -> Iterator[list[Value]]:
    """Each element of a row of `a`, as the vector that each of the unit's states multiplies b by."""
    for k in range(count):
        element = restore((row + a.step(stride) * k).load(storage(a.dtype, 1)), a.dtype, unit.a, isa)
        yield [element.shuffle([state] * unit.sums_type.lanes) for state in range(unit.states)]


def plain_unit(isa: Isa, problem: Problem) -> Unit | None:
    """The unit of a kernel that adds one term at a time to each whole sum, if such a kernel may run."""
    product = product_of(problem)
    if product.summed or problem.encoding or len(product.b) > 1:
        return None
    *better, unit = units.available(isa, product.a.dtype, product.b[0].dtype, product.accumulator)
    rounds = product.accumulator.kind in ("float", "complex")
    return None if problem.invariant and better and rounds else unit  # the others sum in another order


def candidates(isa: Isa, problem: Problem) -> Iterator[Tiny]:
    product = product_of(problem)
    if max(problem.n, product.k) > _MAX_SIZE or not (unit := plain_unit(isa, problem)):
        return
    a, b = product.a, product.b[0]
    vectors = ceil_div(problem.n, unit.width)
    spills = product.k * vectors > isa.registers
    row = product.k * max(vectors * unit.cycles * (1 + spills), 0.3) + product.k * (a.dtype is not unit.a) + 1
    column = product.k * (0.6 / min(problem.n, unit.width) if b.is_contiguous_along(-1) else 1.0)
    element = EpilogueSpec.of(isa, problem).cycles * vectors * unit.width / problem.n / 2
    cycles = prod(problem.batch) * (problem.m * (row + element * problem.n) + column * problem.n + 10)
    cycles = max(cycles, 0.1 * problem.traffic / kernel.MEMORY_BYTES_PER_CYCLE)
    yield Tiny(isa, unit, grid.Costs(element, row, column), cycles)
