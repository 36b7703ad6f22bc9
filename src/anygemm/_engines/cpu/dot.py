"""The kernel for a few rows by a matrix whose columns are contiguous along K.

Each sum is a dot product, vectorised along K, so b streams through once and nothing is packed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from ..._core.problem import Problem
from ..._runtime.ir import I64, POINTER, VOID, Function, Module, Value, Variable
from ..._runtime.pool import Work
from . import epilogue, grid, kernel, terms, units
from .convert import restore
from .epilogue import EpilogueSpec
from .isa import Isa
from .kernel import Frame, KernelStep, ceil_div
from .runs import Access
from .shuffles import deinterleave, fold
from .terms import Terms, TermsSpec
from .units import Unit

_HEIGHTS = (4, 2, 1)
_MAX_ROWS = 32
_MAX_COLUMNS = 240
_SUMS_STRIDE = 8 * (_MAX_COLUMNS + 8)
_PREFETCH_BYTES = 512


class DotSpec(NamedTuple):
    isa: Isa
    unit: Unit
    a: Access
    b: Access
    terms: TermsSpec

    @property
    def columns(self) -> int:
        """Of a tile."""
        return 4 if self.isa.registers > 16 else 3 - self.unit.temporaries

    def write(self) -> Module:
        module = Module()
        tiles = {height: self._tile(module, height) for height in _HEIGHTS}
        f, parameters, workspace, task = kernel.begin(module)
        blocks = grid.blocks(f, parameters, task)
        (k,) = parameters.words(1)
        factors, part_stride = Terms(parameters, self.terms), f.index(_MAX_ROWS * _SUMS_STRIDE)
        strides = factors.a_row_stride, factors.a_k_stride, factors.b_column_stride, factors.b_k_stride
        for block in blocks:
            for term in factors.loop(block):
                for column in f.range(0, block.columns, self.columns):
                    for row in f.range(0, block.rows, _HEIGHTS[0]):
                        tile, rows = f.address_of(tiles[_HEIGHTS[0]]), block.rows - row
                        for height in _HEIGHTS[1:]:
                            tile = (rows <= height).where(f.address_of(tiles[height]), tile)
                        a, b = term.a + row * factors.a_row_stride, term.b + column * factors.b_column_stride
                        sums = (
                            workspace
                            + term.part * part_stride
                            + row * _SUMS_STRIDE
                            + column * self.unit.accumulator.size
                        )
                        f.call(
                            tile,
                            VOID,
                            a,
                            b,
                            sums,
                            *strides,
                            rows,
                            block.columns - column,
                            k,
                            term.is_first.to(I64),
                        )
            epilogue.call(parameters, block, workspace, _SUMS_STRIDE, part_stride)
        return module

    def _tile(self, module: Module, height: int) -> Function:
        """Rows and columns past the real ones repeat the last, and their sums land in padding."""
        f = module.function(f"tile_{height}", *[POINTER] * 3, *[I64] * 8)
        a, b, target, row_stride, a_k_stride, column_stride, b_k_stride, rows, columns, ks, is_first = (
            f.arguments
        )
        unit, isa, run = self.unit, self.isa, self.unit.width * self.unit.depth
        a_rows = [a + (rows - 1).at_most(row) * row_stride for row in range(height)]
        b_columns = [b + (columns - 1).at_most(column) * column_stride for column in range(self.columns)]
        a_step, b_step = self.a.step(a_k_stride), self.b.step(b_k_stride)
        # A single row has too few sums to hide the latency of one, so it alternates between two sets.
        sets = 2 if height == 1 else 1
        sums = [[[Variable(*unit.zero(f)) for _ in b_columns] for _ in a_rows] for _ in range(sets)]

        def multiply(k: Value, cells: Sequence[Sequence[Variable]], count: Value | None = None) -> None:
            stored = [self.b.load(isa, column + k * b_step, b_step, run, count) for column in b_columns]
            vectors = [restore(vector, self.b.dtype, unit.b, isa) for vector in stored]
            for row, row_cells in zip(a_rows, cells, strict=True):
                left = restore(
                    self.a.load(isa, row + k * a_step, a_step, run, count), self.a.dtype, unit.a, isa
                )
                for cell, right in zip(row_cells, vectors, strict=True):
                    cell.value = unit.step(cell.value, left, right)

        runs = max(sets, min(4, 64 // (run * self.b.dtype.size)))  # about a cache line of b
        whole = ks - ks % (runs * run)
        for k in f.range(0, whole, runs * run):
            if self.b.spacing == "contiguous":
                # Near the end of these columns, go on to the start of the next ones.
                ahead = k * b_step + _PREFETCH_BYTES
                ahead = (ahead < ks * b_step).where(ahead, ahead - ks * b_step + column_stride * self.columns)
                for column in b_columns:
                    for line in range(0, runs * run * self.b.dtype.size, 64):
                        (column + ahead + line).prefetch()
            for index in range(runs):
                multiply(k + index * run, sums[index % sets])
        for k in f.range(whole, ks, run):
            multiply(k, sums[0], ks - k)

        for row in range(height):
            vectors = [cell.value for cell in sums[0][row]]
            for other in sums[1:]:
                vectors = [
                    unit.combine(vector, cell.value) for vector, cell in zip(vectors, other[row], strict=True)
                ]
            totals, address = self._totals(vectors), target + row * _SUMS_STRIDE
            address.store(is_first.differs(0).where(totals, unit.combine(totals, address.load(totals.type))))
        return f

    def _totals(self, vectors: Sequence[Value]) -> Value:
        """A lane for the sum of each vector's lanes."""
        count, combine = len(vectors), self.unit.combine
        first, second, third, fourth = (fold(vector, combine, 4) for vector in (*vectors, *vectors)[:4])
        lanes = range(2 * first.lanes)
        halves = [
            combine(*deinterleave(pair))
            for pair in (first.shuffle(lanes, second), third.shuffle(lanes, fourth))
        ]
        joined = halves[0].shuffle(lanes, halves[1])
        return (combine(*deinterleave(joined)) if joined.lanes > 4 else joined).shuffle(range(count))


class Dot(NamedTuple):
    isa: Isa
    unit: Unit
    transposed: bool
    costs: grid.Costs
    cycles: float

    @property
    def name(self) -> str:
        return f"dot,unit={self.unit.name}{',transposed' * self.transposed}"

    def step(self, problem: Problem) -> KernelStep:
        problem = kernel.batched(problem.transposed() if self.transposed else problem)
        spec, frame, product = _spec(self.isa, self.unit, problem), Frame(problem), problem.product
        assert product
        workspace_bytes = len(product.b) * _MAX_ROWS * _SUMS_STRIDE + epilogue.SUMS_PADDING

        def divide(threads: int) -> Work:
            cut = grid.divide(
                problem.shape, threads, (_MAX_ROWS, _MAX_COLUMNS), (_HEIGHTS[0], spec.columns), self.costs
            )
            words = [*cut.words, product.k, *terms.words(problem, frame)]
            return Work(cut.tasks, [*words, *epilogue.call_words(self.isa, problem, frame)], workspace_bytes)

        return KernelStep(f"cpu: dot-product kernel ({self.isa.name})", spec, frame, divide, self.cycles)


def _spec(isa: Isa, unit: Unit, problem: Problem) -> DotSpec:
    assert problem.product
    a, b = Access.of(problem.product.a, -1), Access.of(problem.product.b[0], -2)
    return DotSpec(isa, unit, a, b, TermsSpec.of(problem))


def candidates(isa: Isa, problem: Problem) -> Iterator[Dot]:
    product = problem.product
    assert product
    # The order of its sums is not the blocked kernel's, which a larger M would run.
    if problem.invariant or product.panels or product.accumulator.kind == "complex":
        return
    transposed = problem.n < problem.m and len(product.b) == 1
    oriented = problem.transposed() if transposed else problem
    assert oriented.product
    a, b = oriented.product.a, oriented.product.b[0]
    if min(problem.m, problem.n) > _MAX_ROWS or not (b.is_contiguous_along(-2) or oriented.n <= 4):
        return
    usable = units.available(isa, a.dtype, b.dtype, product.accumulator)
    unit = next(unit for unit in usable if unit.name != "amx" and unit.states == 1 and not unit.flips)
    spec, run = _spec(isa, unit, oriented), unit.width * unit.depth
    products = prod(product.summed) * len(product.b)

    def loading(access: Access, converts: bool) -> float:
        return run if access.spacing == "strided" else 0.6 + 0.5 * converts

    rows = oriented.m + (oriented.m % 4 == 3)
    loads = rows * loading(spec.a, a.dtype is not unit.a) + ceil_div(rows, 4) * spec.columns * loading(
        spec.b, b.dtype is not unit.b
    )
    step = 1.15 * rows * spec.columns * unit.cycles + 0.3 * loads
    tail = (30 * (rows + spec.columns) if not spec.b.is_maskable(isa) else 0) * bool(product.k % run)
    tile = ceil_div(product.k, run) * max(step, loads) + 10 * rows + 30 + tail
    element = products * tile * ceil_div(oriented.n, spec.columns) / (oriented.m * oriented.n)
    column = 0.5 * products * product.k * b.dtype.size / kernel.MEMORY_BYTES_PER_CYCLE
    costs = grid.Costs(
        element + EpilogueSpec.of(isa, oriented).cycles,
        column=column * (0.15 if b.stored_bytes < 1 << 18 else 1),
    )
    yield Dot(isa, unit, transposed, costs, prod(problem.batch) * costs.of(oriented.m, oriented.n))
