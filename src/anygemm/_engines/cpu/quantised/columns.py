"""What both kernels share: the walk over a block's columns, and the folding of their planes.

Folding gives each block a float32 scale and offset. So `level * scale + offset` is a weight, in any format.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from ...._core.blocks import SUPER_BLOCK, Blocks
from ...._core.problem import Problem, product_of
from ...._core.sizes import round_up
from ...._core.view import View
from ...._runtime.ir import F32, I64, POINTER, VOID, Function, Module, Value
from ...._runtime.pool import CallersRows, Work
from .. import grid, kernel
from ..codegen.convert import decode, storage
from ..elementwise import epilogue
from ..isa import Isa
from ..kernel import LINE, CpuStep, Frame, KernelSpec, unravel

MAX_ROWS = 64  # of a task
_MAX_COLUMNS = 128
SUMS_STRIDE = 4 * _MAX_COLUMNS + LINE
_PART_STRIDE = MAX_ROWS * SUMS_STRIDE
_FOLDED_AT_ONCE = 8  # blocks, which must lie in one super-block
_ZEROS_AFTER = 32  # folded blocks, which a vector may reach


class Walk(NamedTuple):
    """All that the walk's code depends on."""

    isa: Isa
    encoding: Blocks  # whose block size counts only if it has super-blocks
    batch_rank: int
    parts: int
    columns: int  # of a tile
    heights: tuple[int, ...]  # of the tiles, from the highest down

    @staticmethod
    def of(isa: Isa, problem: Problem, columns: int, heights: tuple[int, ...]) -> Walk:
        encoding = problem.encoding
        assert isinstance(encoding, Blocks)
        encoding = encoding if encoding.has_super_blocks else encoding._replace(size=0)
        return Walk(isa, encoding, max(len(problem.batch), 1), len(product_of(problem).b), columns, heights)


class Strip(NamedTuple):
    """The columns of a tile, by all of a task's rows. Columns past the end repeat the last."""

    a: Value
    a_strides: Sequence[Value]  # of a row, and along K
    rows: Value
    codes: list[Value]
    folded: Value  # for each column a line of scales, and then a line of offsets
    line_bytes: Value
    sums: Value
    room: Value  # for the kernel's own use
    k: Value
    size: Value  # of a block


def strips(module: Module, walk: Walk) -> Iterator[Strip]:
    """Writes a kernel, but for the body of its loop over strips."""
    fold_planes = _write_folding(module, walk.isa, walk.encoding)
    f, parameters, workspace, task = kernel.begin(module)
    blocks = grid.blocks(f, parameters, task)
    *batch, k, size, block_count, line_bytes = parameters.words(walk.batch_rank + 4)
    a = parameters.view(walk.batch_rank + 2)
    parts = [[parameters.view(walk.batch_rank + 2) for _ in walk.encoding.names] for _ in range(walk.parts)]
    folded = workspace + _sums_bytes(walk)
    room = folded + 2 * walk.columns * line_bytes
    for block in blocks:
        item = unravel(block.item, batch)
        for part, sections in enumerate(parts):
            for column in f.range(0, block.columns, walk.columns):
                codes = []
                for j in range(walk.columns):
                    own = block.column + (column + j).at_most(block.columns - 1)
                    start, *planes = (x.at(*item) + own * x.strides[-1] for x in sections)
                    f.call(fold_planes, VOID, folded + 2 * j * line_bytes, line_bytes, block_count, *planes)
                    codes.append(start)
                of_a = a.at(*item, block.row), a.strides[-2:], block.rows
                sums = workspace + part * _PART_STRIDE + column * 4
                yield Strip(*of_a, codes, folded, line_bytes, sums, room, k, size)
        epilogue.call(parameters, block, workspace, SUMS_STRIDE, f.index(_PART_STRIDE))


def tiles(strip: Strip, functions: dict[int, Function]) -> Iterator[tuple[Value, Value, Value, Value]]:
    """A loop down the strip. It gives the lowest tile that fits, its `a`, its sums, and the rows left."""
    f, (highest, *lower) = strip.a.function, functions
    for row in f.range(0, strip.rows, highest):
        tile, rows = f.address_of(functions[highest]), strip.rows - row
        for height in lower:
            tile = (rows <= height).where(f.address_of(functions[height]), tile)
        yield tile, strip.a + row * strip.a_strides[0], strip.sums + row * SUMS_STRIDE, rows


def can_fold(encoding: Blocks) -> bool:
    return not encoding.has_super_blocks or encoding.size * _FOLDED_AT_ONCE <= SUPER_BLOCK


def _sums_bytes(walk: Walk) -> int:
    return walk.parts * _PART_STRIDE + epilogue.SUMS_PADDING


def _write_folding(module: Module, isa: Isa, encoding: Blocks) -> Function:
    f = module.function("fold_planes", POINTER, I64, I64, *[POINTER] * len(encoding.planes))
    folded, line_bytes, count, *starts = f.arguments
    for block in f.range(0, count, _FOLDED_AT_ONCE):
        one, nothing = (f.constant(F32[_FOLDED_AT_ONCE], x) for x in (1, 0))
        planes = {"zeros": one * encoding.zero}
        for (name, dtype), start in zip(encoding.planes, starts, strict=True):
            index = block // (SUPER_BLOCK // encoding.size) if "super" in name else block
            first = start if name == "row_scales" else start + index * dtype.size
            planes[name] = decode(first.load(storage(dtype, _FOLDED_AT_ONCE)), dtype, isa).to(F32)
            if name == "row_scales" or "super" in name:
                planes[name] = planes[name].shuffle([0] * _FOLDED_AT_ONCE)
        scale = planes["scales"] * planes.get("super_scales", one)
        offset = planes.get("minimums", nothing) * planes.get("super_minimums", one) - scale * planes["zeros"]
        for line, numbers in ((folded, scale), (folded + line_bytes, offset)):
            (line + block * 4).store(numbers * planes.get("row_scales", one))
    for line in (folded, folded + line_bytes):
        (line + count * 4).store(f.constant(F32[_ZEROS_AFTER], 0))
    return f


def step(
    description: str,
    spec: KernelSpec,
    walk: Walk,
    problem: Problem,
    a: View,
    costs: grid.Costs,
    room: int = 0,
) -> CpuStep:
    """`a` is what the kernel reads in the place of the problem's, and `room` the bytes of a strip's."""
    cycles, a = cycles_of(problem, costs), a if problem.batch else a.broadcast((1, *a.shape))
    problem = kernel.batched(problem)
    product, encoding = product_of(problem), problem.encoding
    assert isinstance(encoding, Blocks)
    views = [a, *(view for part in product.factors[1:] for view in part.views)]
    frame, block_count = Frame(problem, *views), encoding.padded_k(product.k) // encoding.size
    line_bytes = round_up(4 * (block_count + _ZEROS_AFTER), LINE)

    def divide(threads: int) -> Work:
        limits, multiples = (MAX_ROWS, _MAX_COLUMNS), (walk.heights[0], walk.columns)
        cut = grid.divide(problem.shape, threads, limits, multiples, costs)
        words = [*cut.words, *problem.batch, product.k, encoding.size, block_count, line_bytes]
        words += [*frame.words(views), *epilogue.call_words(walk.isa, problem, frame)]
        return Work(cut.tasks, words, _sums_bytes(walk) + 2 * walk.columns * line_bytes + room)

    return CpuStep(description, spec, frame, divide, cycles, CallersRows(1, walk.heights[0]))


def cycles_of(problem: Problem, costs: grid.Costs) -> float:
    return prod(problem.batch) * costs.of(problem.m, problem.n)
