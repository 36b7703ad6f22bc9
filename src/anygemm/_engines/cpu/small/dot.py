"""The kernel for a few rows by a matrix whose columns are contiguous along K.

Each sum is a dot product, vectorised along K, so b streams through once and nothing is packed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

from ...._core.dtypes import DType
from ...._core.problem import Problem, product_of
from ...._core.sizes import ceil_div
from ...._runtime.ir import BOOL, I64, POINTER, VOID, Module, Value, Variable
from ...._runtime.pool import CallersRows, Work
from .. import grid, kernel
from ..blocked.microkernel import accumulate
from ..codegen import terms, units
from ..codegen.convert import conversion_cycles, restore
from ..codegen.runs import Access
from ..codegen.shuffles import fold, interleave
from ..codegen.terms import Terms, TermsSpec
from ..codegen.units import Unit
from ..elementwise import epilogue, stretches
from ..elementwise.epilogue import EpilogueSpec
from ..isa import Isa, l2_bytes
from ..kernel import L1_BYTES, L2_BYTES_PER_CYCLE, LINE, CpuStep, Frame

_MAX_ROWS = 32
_MAX_COLUMNS = 240
_SHORT_COLUMN_BYTES = 256
_SUMS_STRIDE = 16 * (_MAX_COLUMNS + 4)
_PART_STRIDE = _MAX_ROWS * _SUMS_STRIDE


class _Arguments(NamedTuple):
    """A tile's arguments. Rows and columns past the end repeat the last, and their sums go to padding."""

    a: Value
    b: Value
    sums: Value
    a_row_stride: Value
    a_k_stride: Value
    b_column_stride: Value
    b_k_stride: Value
    rows: Value
    columns: Value  # from the tile's first to the block's last
    spacing: Value  # from one of the tile's columns to the next
    k: Value
    is_first: Value  # if not, add to the sums


class DotSpec(NamedTuple):
    isa: Isa
    unit: Unit
    a: Access
    b: Access
    terms: TermsSpec
    columns: int  # of a tile
    heights: tuple[int, ...]  # of the tiles, from the highest down

    @property
    def run(self) -> int:
        """The elements in a vector."""
        return self.unit.width * self.unit.depth

    def write(self) -> Module:
        module = Module()
        tiles = {height: _TileWriter(module, self, height).f for height in self.heights}
        f, parameters, workspace, task = kernel.begin(module)
        blocks = grid.narrowed(f, parameters, task)
        (k,) = parameters.words(1)
        factors, highest = Terms(parameters, self.terms), self.heights[0]
        strides = factors.a_row_stride, factors.a_k_stride, factors.b_column_stride, factors.b_k_stride
        for block in blocks:
            for term in factors.loop(block):
                # Each of a tile's columns follows the last tile's, so b is read in a few long streams.
                spacing = (block.columns + (self.columns - 1)) // self.columns
                for column in f.range(spacing):
                    b = term.b + column * factors.b_column_stride
                    sums = workspace + term.part * _PART_STRIDE + column * self.unit.accumulator.size
                    for row in f.range(0, block.rows, highest):
                        tile, rows = f.address_of(tiles[highest]), block.rows - row
                        for height in self.heights[1:]:
                            tile = (rows <= height).where(f.address_of(tiles[height]), tile)
                        pointers = term.a + row * factors.a_row_stride, b, sums + row * _SUMS_STRIDE
                        sizes = rows, block.columns - column, spacing, k
                        f.call(tile, VOID, *_Arguments(*pointers, *strides, *sizes, term.is_first))
            epilogue.call(parameters, block, workspace, _SUMS_STRIDE, f.index(_PART_STRIDE))
        return module


class _TileWriter:
    """Writes the code for one tile. Sums are indexed by set, row, real or imaginary part, and column."""

    def __init__(self, module: Module, spec: DotSpec, height: int) -> None:
        self.f = f = module.function(f"tile_{height}", *[POINTER] * 3, *[I64] * 8, BOOL)
        self.spec, self.given = spec, _Arguments(*f.arguments)
        given, unit = self.given, spec.unit
        self.a = [given.a + (given.rows - 1).at_most(row) * given.a_row_stride for row in range(height)]
        self.b = [
            given.b + (given.columns - 1).at_most(given.spacing * j) * given.b_column_stride
            for j in range(spec.columns)
        ]
        self.a_step, self.b_step = spec.a.step(given.a_k_stride), spec.b.step(given.b_k_stride)

        # Too few sums would wait on their own latency, so they alternate between sets.
        count = ceil_div(2 if spec.columns > 1 else 4, height * unit.states)
        sets = [
            [[[Variable(zero) for _ in self.b] for zero in unit.zero(f)] for _ in self.a]
            for _ in range(count)
        ]
        runs = max(count, min(4, LINE // (spec.run * spec.b.dtype.size)))  # about a cache line of b
        whole = given.k - given.k % (runs * spec.run)
        for k in f.range(0, whole, runs * spec.run):
            if spec.b.spacing == "contiguous":
                self.prefetch(k, runs * spec.run)
            for index in range(runs):
                self.multiply(sets[index % count], k + index * spec.run)
        if spec.b.spacing == "contiguous":
            with f.when(whole.equals(0)):  # columns this short never enter the loop above
                self.prefetch(whole, spec.run)
        for k in f.range(whole, given.k, spec.run):
            self.multiply(sets[0], k, given.k - k)

        for row, row_sets in enumerate(zip(*sets, strict=True)):
            totals = interleave([self.totals(component) for component in zip(*row_sets, strict=True)])
            for j in range(spec.columns):
                total = totals.shuffle(range(j * unit.states, (j + 1) * unit.states))
                address = given.sums + row * _SUMS_STRIDE + given.spacing * (j * unit.accumulator.size)
                address.store(given.is_first.where(total, unit.combine(total, address.load(total.type))))

    def prefetch(self, k: Value, elements: int) -> None:
        """Near the end of these columns, go on to the start of the next ones."""
        size = self.spec.b.dtype.size
        ahead, length = k * size + self.spec.isa.prefetch_bytes, self.given.k * size
        ahead = (ahead < length).where(ahead, ahead - length + self.given.b_column_stride)
        # Short columns make streams that end before the hardware has noticed them, so fetch the next block.
        in_next_block = self.given.spacing * self.spec.columns * self.given.b_column_stride + k * size
        ahead = (length <= _SHORT_COLUMN_BYTES).where(in_next_block, ahead)
        for column in self.b:
            for line in range(0, elements * size, LINE):
                (column + ahead + line).prefetch()

    def multiply(self, sums: list[list[list[Variable]]], k: Value, count: Value | None = None) -> None:
        isa, unit = self.spec.isa, self.spec.unit

        def load(access: Access, line: Value, step: Value | int, wanted: DType) -> Value:
            return restore(
                access.load(isa, line + k * step, step, self.spec.run, count), access.dtype, wanted, isa
            )

        b = [load(self.spec.b, column, self.b_step, unit.b) for column in self.b]
        for row, components in zip(self.a, sums, strict=True):
            a = load(self.spec.a, row, self.a_step, unit.a)
            factors = [a]
            if unit.accumulator.kind == "complex":  # (re, -im) gives the real part, and (im, re) the other
                signs = self.f.vector(a.type.scalar, [1, -1] * unit.width)
                factors = [a * signs, a.shuffle(lane ^ 1 for lane in range(a.lanes))]
            for factor, cells in zip(factors, components, strict=True):
                accumulate(isa, unit, cells, factor, b)

    def totals(self, sets: Sequence[Sequence[Variable]]) -> Value:
        """Adds up each column's vectors, and gives the totals with one column in each lane."""
        combine = self.spec.unit.combine
        vectors = [reduce(combine, (cell.value for cell in cells)) for cells in zip(*sets, strict=True)]
        quartet = [fold(vector, combine, 4) for vector in (vectors * 4)[:4]]
        return fold(interleave(quartet), combine, 4).shuffle(range(len(self.b)))


class Dot(NamedTuple):
    isa: Isa
    unit: Unit
    transposed: bool
    costs: grid.Costs
    cycles: float

    @property
    def name(self) -> str:
        return f"dot,unit={self.unit.name}{',transposed' * self.transposed}"

    @property
    def can_reduce_rows(self) -> bool:
        return not self.transposed

    def step(self, problem: Problem) -> CpuStep:
        problem = kernel.batched(problem.transposed() if self.transposed else problem)
        spec, frame, product = _spec(self.isa, self.unit, problem), Frame(problem), product_of(problem)
        workspace_bytes = len(product.b) * _PART_STRIDE + epilogue.SUMS_PADDING

        def divide(threads: int) -> Work:
            limits, multiples = (_MAX_ROWS, _MAX_COLUMNS), (spec.heights[0], spec.columns)
            cut = stretches.divide(problem, threads, limits, multiples, self.costs)
            words = [*cut.words, cut.width, product.k, *terms.words(problem, frame)]
            return Work(cut.tasks, [*words, *stretches.call_words(self.isa, problem, frame)], workspace_bytes)

        rows = CallersRows(1, spec.heights[0])
        rows = CallersRows(2, spec.columns) if self.transposed else rows
        return CpuStep(f"cpu: dot-product kernel ({self.isa.name})", spec, frame, divide, self.cycles, rows)


def _spec(isa: Isa, unit: Unit, problem: Problem) -> DotSpec:
    a, b = Access.of(product_of(problem).a, -1), Access.of(product_of(problem).b[0], -2)
    # Each column is a stream from memory: four are best, where the registers allow.
    is_low = isa.registers <= 16 and problem.m * unit.states <= 2
    columns = 1 if problem.n == 1 else 4 if isa.registers > 16 or is_low else 3 - unit.temporaries
    heights = tuple(height // unit.states for height in (4, 2, 1)[is_low:] if height >= unit.states)
    if problem.is_symmetric and unit.states == 1:  # a lone row's sums would be added in another order
        heights = heights[:-1]
    return DotSpec(isa, unit, a, b, TermsSpec.of(problem), columns, heights)


def candidates(isa: Isa, problem: Problem) -> Iterator[Dot]:
    # The order of its sums is not the blocked kernel's, which a larger M would run.
    if problem.invariant or problem.encoding or min(problem.m, problem.n) > _MAX_ROWS:
        return
    transposed = problem.n < problem.m and len(product_of(problem).b) == 1
    oriented = problem.transposed() if transposed else problem
    product = product_of(oriented)
    if product.b[0].is_contiguous_along(-2) or oriented.n <= 4:
        available = units.available(isa, product.a.dtype, product.b[0].dtype, product.accumulator)
        usable = [unit for unit in available if unit.name not in ("amx", "halves") and not unit.flips]
        costs = {unit: _costs(_spec(isa, unit, oriented), oriented) for unit in usable}
        unit = min(usable, key=lambda unit: costs[unit].element)
        yield Dot(
            isa, unit, transposed, costs[unit], prod(problem.batch) * costs[unit].of(oriented.m, oriented.n)
        )


def _costs(spec: DotSpec, problem: Problem) -> grid.Costs:
    product, unit = product_of(problem), spec.unit

    def loading(access: Access, wanted: DType) -> float:
        return (
            0.8 * spec.run if access.spacing == "strided" else 0.6 + conversion_cycles(access.dtype, wanted)
        )

    rows, products = problem.m + (problem.m % 4 == 3), prod(product.summed) * len(product.b)
    loads = rows * loading(spec.a, unit.a) + ceil_div(rows, spec.heights[0]) * spec.columns * loading(
        spec.b, unit.b
    )
    step = max(loads, 1.2 * rows * spec.columns * unit.cycles + 0.3 * loads)
    # Long rows come from an outer cache for each tile: a's every time, and b's after the first.
    a_bytes, b_bytes = (spec.run * access.dtype.size for access in (spec.a, spec.b))
    all_of_a = problem.m * product.k * spec.a.dtype.size
    if all_of_a > L1_BYTES:
        speed = L2_BYTES_PER_CYCLE if all_of_a <= l2_bytes() // 2 else L2_BYTES_PER_CYCLE / 2
        step = max(
            step, (rows * a_bytes + (ceil_div(rows, spec.heights[0]) - 1) * spec.columns * b_bytes) / speed
        )
    is_staged = product.k % spec.run != 0 and not spec.b.is_maskable(spec.isa)
    tile = ceil_div(product.k, spec.run) * step + 14 * rows + 50 + 30 * (rows + spec.columns) * is_staged
    element = products * tile * ceil_div(problem.n, spec.columns) / (problem.m * problem.n)
    memory = products * product.k * spec.b.dtype.size / kernel.MEMORY_BYTES_PER_CYCLE
    is_cached = product.b[0].stored_bytes <= l2_bytes() // 2
    element += EpilogueSpec.of(spec.isa, problem).cycles
    return grid.Costs(element, column=0.4 * memory * (0.15 if is_cached else 1.0))
