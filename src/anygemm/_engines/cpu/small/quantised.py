"""The kernel for a few rows by quantised weights, which it decodes in registers.

A column's planes are first folded into a float32 scale and offset for each block. The main loop is then
the same for every format: `level * scale + offset` is a weight.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import gcd, prod
from typing import NamedTuple

from ...._core.blocks import SUPER_BLOCK, Blocks
from ...._core.dtypes import FLOAT32, UINT8
from ...._core.problem import Problem, product_of
from ...._core.protocols import Declined
from ...._core.sizes import ceil_div, round_up
from ...._runtime.ir import F32, I32, I64, POINTER, U8, VOID, Function, Module, Value, Variable
from ...._runtime.pool import CallersRows, Work
from .. import grid, kernel
from ..codegen import instructions
from ..codegen.convert import decode, storage
from ..codegen.runs import Access
from ..codegen.shuffles import fold
from ..elementwise import epilogue
from ..isa import Isa
from ..kernel import LINE, CpuStep, Frame, unravel

_MAX_ROWS = 12  # with more, decoding once into workspace is faster
_MAX_COLUMNS = 128
_SUMS_STRIDE = 4 * _MAX_COLUMNS + LINE
_PART_STRIDE = _MAX_ROWS * _SUMS_STRIDE
_FOLDED_AT_ONCE = 8  # blocks, which must lie in one super-block
_PREFETCH_BYTES = 512


class _Arguments(NamedTuple):
    """A tile's. Rows and columns past the end repeat the last, and their sums go to padding."""

    a: Value
    codes: Value
    folded: Value  # for each column its scales, and then its offsets
    sums: Value
    a_row_stride: Value
    a_k_stride: Value
    column_stride: Value
    folded_stride: Value
    rows: Value
    columns: Value
    k: Value
    size: Value  # of a block


class QuantisedSpec(NamedTuple):
    isa: Isa
    a: Access
    encoding: Blocks  # with larger blocks cut to 32 weights, which is what a loop takes at once
    batch_rank: int
    parts: int
    columns: int  # of a tile
    heights: tuple[int, ...]  # of the tiles, from the highest down

    def write(self) -> Module:
        module = Module()
        tiles = {height: _TileWriter(module, self, height).f for height in self.heights}
        fold_planes = _write_folding(module, self.isa, self.encoding)
        f, parameters, workspace, task = kernel.begin(module)
        blocks = grid.blocks(f, parameters, task)
        *batch, k, size, block_count, folded_stride = parameters.words(self.batch_rank + 4)
        a = parameters.view(self.batch_rank + 2)
        parts = [
            [parameters.view(self.batch_rank + 2) for _ in self.encoding.names] for _ in range(self.parts)
        ]
        folded = workspace + self.parts * _PART_STRIDE + epilogue.SUMS_PADDING
        for block in blocks:
            item = unravel(block.item, batch)
            for part, (codes, *planes) in enumerate(parts):
                for column in f.range(0, block.columns, self.columns):
                    columns, first = block.columns - column, block.column + column
                    for j in f.range(self.columns):
                        own = first + j.at_most(columns - 1)
                        starts = (plane.at(*item) + own * plane.strides[-1] for plane in planes)
                        f.call(
                            fold_planes,
                            VOID,
                            folded + 2 * j * folded_stride,
                            folded_stride,
                            block_count,
                            *starts,
                        )
                    for row in f.range(0, block.rows, self.heights[0]):
                        tile, rows = f.address_of(tiles[self.heights[0]]), block.rows - row
                        for height in self.heights[1:]:
                            tile = (rows <= height).where(f.address_of(tiles[height]), tile)
                        sums = workspace + part * _PART_STRIDE + row * _SUMS_STRIDE + column * 4
                        pointers = a.at(*item, block.row + row), codes.at(*item) + first * codes.strides[-1]
                        strides = *a.strides[-2:], codes.strides[-1], folded_stride
                        f.call(tile, VOID, *pointers, folded, sums, *strides, rows, columns, k, size)
            epilogue.call(parameters, block, workspace, _SUMS_STRIDE, f.index(_PART_STRIDE))
        return module


def _write_folding(module: Module, isa: Isa, encoding: Blocks) -> Function:
    f = module.function("fold_planes", POINTER, I64, I64, *[POINTER] * len(encoding.planes))
    folded, stride, count, *starts = f.arguments
    for block in f.range(0, count, _FOLDED_AT_ONCE):
        one, nothing = (f.constant(F32[_FOLDED_AT_ONCE], x) for x in (1, 0))
        planes = {"zeros": one * encoding.zero}
        for (name, dtype), start in zip(encoding.planes, starts, strict=True):
            is_shared = name == "row_scales" or "super" in name
            index = (
                0 if name == "row_scales" else block // (SUPER_BLOCK // encoding.size) if is_shared else block
            )
            numbers = decode((start + index * dtype.size).load(storage(dtype, _FOLDED_AT_ONCE)), dtype, isa)
            planes[name] = numbers.to(F32).shuffle([0] * _FOLDED_AT_ONCE) if is_shared else numbers.to(F32)
        scale = planes["scales"] * planes.get("super_scales", one)
        offset = planes.get("minimums", nothing) * planes.get("super_minimums", one) - scale * planes["zeros"]
        (folded + block * 4).store(scale * planes.get("row_scales", one))
        (folded + stride + block * 4).store(offset * planes.get("row_scales", one))
    return f


class _TileWriter:
    """Writes the code for one tile. Sums are indexed by set, row and column."""

    def __init__(self, module: Module, spec: QuantisedSpec, height: int) -> None:
        self.f = f = module.function(f"tile_{height}", *[POINTER] * 4, *[I64] * 8)
        self.spec, self.given, self.lanes = spec, _Arguments(*f.arguments), spec.isa.vector_bytes // 4
        given, halves = self.given, spec.encoding.codes_in_a_byte
        self.a = [given.a + (given.rows - 1).at_most(row) * given.a_row_stride for row in range(height)]
        self.codes = [
            given.codes + (given.columns - 1).at_most(j) * given.column_stride for j in range(spec.columns)
        ]
        # Too few sums would wait on their own latency, so they alternate between sets.
        self.sets = [
            [[Variable(f.constant(F32[self.lanes], 0)) for _ in self.codes] for _ in self.a]
            for _ in range(ceil_div(spec.isa.registers // 4, height * spec.columns))
        ]
        self.turn = 0

        # A run is the blocks that share bytes. Only the last can reach past K.
        whole, unrolled = given.k // (given.size * halves), spec.encoding.size
        for run in f.range(whole):
            numbers = self.scales_and_offsets(run)
            for start in f.range(0, given.size, unrolled):
                for codes in self.codes:
                    (codes + run * given.size + start + _PREFETCH_BYTES).prefetch()
                for lane in range(0, unrolled, self.lanes):
                    self.multiply(run, start + lane, numbers, is_last=False)
        with f.when(whole * given.size * halves < given.k):
            numbers = self.scales_and_offsets(whole)
            for start in f.range(0, given.size, self.lanes):
                self.multiply(whole, start, numbers, is_last=True)

        for row, row_sets in enumerate(zip(*self.sets, strict=True)):
            for j, cells in enumerate(zip(*row_sets, strict=True)):
                total = fold(reduce(Value.__add__, (cell.value for cell in cells)), Value.__add__)
                (given.sums + row * _SUMS_STRIDE + j * 4).store(total)

    def scales_and_offsets(self, run: Value) -> list[list[list[Value]]]:
        """By column, and then by block of the run."""
        halves, given = self.spec.encoding.codes_in_a_byte, self.given

        def spread(line: int, half: int) -> Value:
            return (
                (given.folded + line * given.folded_stride + (run * halves + half) * 4)
                .load(F32)
                .spread(self.lanes)
            )

        return [
            [[spread(2 * j, half), spread(2 * j + 1, half)] for half in range(halves)]
            for j in range(len(self.codes))
        ]

    def multiply(
        self, run: Value, start: Value, numbers: Sequence[Sequence[Sequence[Value]]], is_last: bool
    ) -> None:
        """One vector of bytes of each column, from `start` within the run."""
        spec, given, lanes = self.spec, self.given, self.lanes
        levels = [self.levels((codes + run * given.size + start).load(U8[lanes])) for codes in self.codes]
        step = spec.a.step(given.a_k_stride)
        for half in range(spec.encoding.codes_in_a_byte):
            k = (run * spec.encoding.codes_in_a_byte + half) * given.size + start
            weights = [own[half].times_plus(*numbers[j][half]) for j, own in enumerate(levels)]
            count = (given.k - k).at_least(0).at_most(lanes) if is_last else None
            if count is not None:  # the padding's weights could overflow, and infinity times 0 is NaN
                weights = [(self.f.vector(I32, range(lanes)) < count.to(I32)).where(x, 0) for x in weights]
            self.turn += 1
            for row, cells in zip(self.a, self.sets[self.turn % len(self.sets)], strict=True):
                a = decode(spec.a.load(spec.isa, row + k * step, step, lanes, count), spec.a.dtype, spec.isa)
                for cell, weight in zip(cells, weights, strict=True):
                    cell.value = a.times_plus(weight, cell.value)

    def levels(self, stored: Value) -> list[Value]:
        """The numbers that the codes stand for: a vector for each half of a byte."""
        encoding = self.spec.encoding
        if encoding.code_type is not UINT8:
            return [decode(stored, encoding.code_type, self.spec.isa)]
        words = stored.to(I32)
        codes = [words] if encoding.bits == 8 else [words & 15, words >> 4]
        return [
            x.to(F32) if encoding.table is None else instructions.look_up(encoding.table, x) for x in codes
        ]


class Quantised(NamedTuple):
    isa: Isa
    costs: grid.Costs
    cycles: float

    def step(self, problem: Problem) -> CpuStep:
        problem = kernel.batched(problem)
        product, encoding = product_of(problem), problem.encoding
        assert isinstance(encoding, Blocks)
        views = [view for factor in product.factors for view in factor.views]
        # Each column's scales and offsets take four registers, which only reuse by several rows repays.
        is_low = self.isa.registers <= 16 and problem.m <= 2
        tiles = (1, (2, 1)) if is_low else (self.isa.registers // 8, (4, 2, 1))
        unrolled = encoding._replace(size=gcd(encoding.size, 32))
        spec = QuantisedSpec(
            self.isa, Access.of(product.a), unrolled, len(problem.batch), len(product.b), *tiles
        )
        frame, block_count = Frame(problem, *views), encoding.padded_k(product.k) // encoding.size
        folded_stride = 4 * round_up(block_count, _FOLDED_AT_ONCE)
        workspace_bytes = spec.parts * _PART_STRIDE + epilogue.SUMS_PADDING + 2 * spec.columns * folded_stride

        def divide(threads: int) -> Work:
            limits, multiples = (_MAX_ROWS, _MAX_COLUMNS), (spec.heights[0], spec.columns)
            cut = grid.divide(problem.shape, threads, limits, multiples, self.costs)
            words = [*cut.words, *problem.batch, product.k, encoding.size, block_count, folded_stride]
            words += [*frame.words(views), *epilogue.call_words(self.isa, problem, frame)]
            return Work(cut.tasks, words, workspace_bytes)

        description = f"cpu: dot products with weights that are decoded in registers ({self.isa.name})"
        return CpuStep(description, spec, frame, divide, self.cycles, CallersRows(1, spec.heights[0]))


def offered(isa: Isa, problem: Problem, encoding: Blocks) -> Quantised | Declined:
    product, lanes = product_of(problem), isa.vector_bytes // 4
    if problem.m > _MAX_ROWS or problem.invariant:  # a larger M would sum in another order
        return Declined(
            f"it decodes weights in registers for at most {_MAX_ROWS} rows, and never with invariant=True"
        )
    if product.accumulator is not FLOAT32 or product.summed or encoding.is_transposed or encoding.is_permuted:
        return Declined("it decodes weights in registers only for a forward product with float32 sums")
    if encoding.size % lanes or (encoding.has_super_blocks and encoding.size * _FOLDED_AT_ONCE > SUPER_BLOCK):
        return Declined(f"it cannot decode blocks of {encoding.size} in registers")
    if encoding.table and isa.vector_bytes < 32:
        return Declined("this processor cannot look a vector up in a table")
    vectors = len(product.b) * product.k / lanes
    costs = grid.Costs(0.9 * vectors + epilogue.EpilogueSpec.of(isa, problem).cycles, column=vectors)
    return Quantised(isa, costs, prod(problem.batch) * costs.of(problem.m, problem.n))
