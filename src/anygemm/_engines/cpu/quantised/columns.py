"""What the kernels share: the walk over a block's columns, a strip at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from ...._core.blocks import Blocks
from ...._core.problem import Problem, product_of
from ...._core.view import View
from ...._runtime.ir import Function, Module, Value
from ...._runtime.pool import CallersRows, Work
from .. import grid, kernel
from ..codegen import codes
from ..codegen.codes import Columns
from ..elementwise import epilogue, stretches
from ..isa import Isa, l2_bytes
from ..kernel import LINE, CpuStep, Frame, KernelSpec, unravel

_MAX_COLUMNS = 256  # of a task
_LEAST_ROWS = 32
SUMS_STRIDE = 4 * _MAX_COLUMNS + LINE


class Walk(NamedTuple):
    """What the loop over strips of columns is compiled for."""

    isa: Isa
    encoding: Blocks
    batch_rank: int
    parts: int
    columns: int  # of a tile
    heights: tuple[int, ...]  # of the tiles, from the highest down

    @staticmethod
    def of(isa: Isa, problem: Problem, columns: int, heights: tuple[int, ...]) -> Walk:
        assert isinstance(problem.encoding, Blocks)
        encoding, parts = codes.without_size(problem.encoding), len(product_of(problem).b)
        return Walk(isa, encoding, max(len(problem.batch), 1), parts, columns, heights)

    @property
    def most_rows(self) -> int:
        """The most rows in a task, which are enough to repay unpacking the codes."""
        return max(128, 8 * self.heights[0])

    @property
    def part_stride(self) -> int:
        return self.most_rows * SUMS_STRIDE

    @property
    def sums_bytes(self) -> int:
        return self.parts * self.part_stride + epilogue.SUMS_PADDING


class Strip(NamedTuple):
    """The part of a task that is one tile wide."""

    a: Value
    a_strides: Sequence[Value]  # of a row, and along K
    rows: Value
    columns: Columns
    codes_stride: Value  # from a column to the next
    sums: Value
    room: Value  # for the kernel's own use
    k: Value
    size: Value  # of a block
    blocks: Value  # in a column, with its padding


def strips(module: Module, walk: Walk) -> Iterator[Strip]:
    """Writes a kernel and its loop over strips. The caller writes that loop's body."""
    f, parameters, workspace, task = kernel.begin(module)
    blocks = grid.narrowed(f, parameters, task)
    *batch, k, size, block_count = parameters.words(walk.batch_rank + 3)
    a = parameters.view(walk.batch_rank + 2)
    parts = [[parameters.view(walk.batch_rank + 2) for _ in walk.encoding.names] for _ in range(walk.parts)]
    columns, room = Columns.room(f, walk.encoding, walk.columns), workspace + walk.sums_bytes
    for block in blocks:
        item = unravel(block.item, batch)
        for part, sections in enumerate(parts):
            starts, strides = [x.at(*item) for x in sections], [x.strides[-1] for x in sections]
            for column in f.range(0, block.columns, walk.columns):
                last = block.column + block.columns - 1
                columns.fill(walk.isa, walk.columns, starts, strides, block.column + column, last)
                of_a = a.at(*item, block.row), a.strides[-2:], block.rows
                sums = workspace + part * walk.part_stride + column * 4
                yield Strip(*of_a, columns, strides[0], sums, room, k, size, block_count)
        epilogue.call(parameters, block, workspace, SUMS_STRIDE, f.index(walk.part_stride))


def tiles(strip: Strip, functions: dict[int, Function]) -> Iterator[tuple[Value, Value, Value, Value]]:
    """A loop down the strip. It gives the lowest tile that fits, its `a`, its sums, and the rows left."""
    f, (highest, *lower) = strip.a.function, functions
    for row in f.range(0, strip.rows, highest):
        tile, rows = f.address_of(functions[highest]), strip.rows - row
        for height in lower:
            tile = (rows <= height).where(f.address_of(functions[height]), tile)
        yield tile, strip.a + row * strip.a_strides[0], strip.sums + row * SUMS_STRIDE, rows


def step(
    description: str, spec: KernelSpec, walk: Walk, problem: Problem, a: View, costs: grid.Costs, room: int
) -> CpuStep:
    """The kernel reads `a` in place of the problem's own, and gets `room` bytes of workspace for a strip."""
    cycles, a = cycles_of(problem, costs), a if problem.batch else a.broadcast((1, *a.shape))
    problem = kernel.batched(problem)
    product, encoding = product_of(problem), problem.encoding
    assert isinstance(encoding, Blocks)
    views = [a, *(view for part in product.factors[1:] for view in part.views)]
    frame, block_count = Frame(problem, *views), encoding.numbers_in_a_row("scales", product.k)
    # Each strip reads a task's rows again, so they should stay in the L2 cache.
    cached_rows = max(l2_bytes() * 3 // 4 // (a.shape[-1] * a.dtype.size), _LEAST_ROWS, 2 * walk.heights[0])

    def divide(threads: int) -> Work:
        limits, multiples = (min(cached_rows, walk.most_rows), _MAX_COLUMNS), (walk.heights[0], walk.columns)
        cut = stretches.divide(problem, threads, limits, multiples, costs)
        words = [*cut.words, cut.width, *problem.batch, product.k, encoding.size, block_count]
        words += [*frame.words(views), *stretches.call_words(walk.isa, problem, frame)]
        return Work(cut.tasks, words, walk.sums_bytes + room)

    return CpuStep(description, spec, frame, divide, cycles, CallersRows(1, walk.heights[0]))


def cycles_of(problem: Problem, costs: grid.Costs) -> float:
    return prod(problem.batch) * costs.of(problem.m, problem.n)
