"""The kernel for a few rows by quantised weights, which it decodes to float32 in registers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import gcd
from typing import NamedTuple

from ...._core.blocks import Blocks
from ...._core.problem import Problem, product_of
from ...._core.protocols import Schedule
from ...._core.sizes import ceil_div, round_up
from ...._runtime.ir import F32, I32, I64, POINTER, U8, U32, VOID, Function, Module, Value, Variable
from .. import grid
from ..codegen import codes
from ..codegen.codes import Levels
from ..codegen.convert import decode
from ..codegen.runs import Access
from ..codegen.shuffles import fold
from ..elementwise.epilogue import EpilogueSpec
from ..isa import Isa
from ..kernel import LINE
from . import columns
from .columns import SUMS_STRIDE, Walk

NAME = "quantised"
_MAX_ROWS = 12  # with more, decoding once into workspace is faster
_PREFETCH_BYTES = 512


class _Arguments(NamedTuple):
    """A tile's, which the codes of each column follow. Rows past the end repeat the last."""

    a: Value
    folded: Value
    sums: Value
    a_row_stride: Value
    a_k_stride: Value
    line_bytes: Value
    rows: Value
    k: Value
    size: Value


class FloatsSpec(NamedTuple):
    isa: Isa
    walk: Walk
    a: Access
    unrolled: int  # the bytes of a column that a loop takes at once

    def write(self) -> Module:
        module = Module()
        functions = {height: _TileWriter(module, self, height).f for height in self.walk.heights}
        fold = self._write_folding(module)
        for strip in columns.strips(module, self.walk):
            f, line_bytes = strip.a.function, (strip.blocks * 4).rounded_up(LINE)
            each = [strip.columns.after(j) for j in range(self.walk.columns)]
            for j, column in enumerate(each):
                f.call(
                    fold, VOID, strip.room + 2 * j * line_bytes, line_bytes, strip.blocks, *column.planes()
                )
            for tile, a, sums, rows in columns.tiles(strip, functions):
                sizes = *strip.a_strides, line_bytes, rows, strip.k, strip.size
                f.call(tile, VOID, a, strip.room, sums, *sizes, *(column.start() for column in each))
        return module

    def _write_folding(self, module: Module) -> Function:
        """A column gets a line of scales, and then a line of offsets."""
        encoding = self.walk.encoding
        f = module.function("fold", POINTER, I64, I64, *[POINTER] * len(encoding.planes))
        lines, line_bytes, count, *planes = f.arguments
        for block in f.range(0, count, self.isa.vector_bytes // 4):
            scale, offset = codes.folded(self.isa, encoding, planes, block, Levels())
            (lines + block * 4).store(scale)
            (lines + line_bytes + block * 4).store(offset)
        return f


class _TileWriter:
    """Writes the code for one tile. Sums are indexed by set, row and column."""

    def __init__(self, module: Module, spec: FloatsSpec, height: int) -> None:
        width, self.encoding = spec.walk.columns, spec.walk.encoding
        self.f = f = module.function(f"tile_{height}", *[POINTER] * 3, *[I64] * 6, *[POINTER] * width)
        self.spec, self.lanes = spec, spec.isa.vector_bytes // 4
        self.given, self.codes = _Arguments(*f.arguments[:-width]), f.arguments[-width:]
        given, halves = self.given, self.encoding.codes_in_a_byte
        self.a = [given.a + (given.rows - 1).at_most(row) * given.a_row_stride for row in range(height)]
        # Too few sums would wait on their own latency, so they alternate between sets.
        self.sets = [
            [[Variable(f.constant(F32[self.lanes], 0)) for _ in self.codes] for _ in self.a]
            for _ in range(ceil_div(spec.isa.registers // 4, height * width))
        ]
        self.turn = 0

        # A run is the blocks that share bytes. Only the last can reach past K.
        whole = given.k // (given.size * halves)
        for run in f.range(whole):
            numbers = self.scales_and_offsets(run)
            for start in f.range(0, given.size, spec.unrolled):
                for start_of_codes in self.codes:
                    (start_of_codes + run * given.size + start + _PREFETCH_BYTES).prefetch()
                for lane in range(0, spec.unrolled, self.lanes):
                    self.multiply(run, start + lane, numbers, is_last=False)
        with f.when(whole * given.size * halves < given.k):
            numbers = self.scales_and_offsets(whole)
            for start in f.range(0, given.size, self.lanes):
                self.multiply(whole, start, numbers, is_last=True)

        for row, row_sets in enumerate(zip(*self.sets, strict=True)):
            for j, cells in enumerate(zip(*row_sets, strict=True)):
                total = fold(reduce(Value.__add__, (cell.value for cell in cells)), Value.__add__)
                (given.sums + row * SUMS_STRIDE + j * 4).store(total)

    def scales_and_offsets(self, run: Value) -> list[list[Value]]:
        """By block of the run, and then by line of the folded planes."""
        halves, given = self.encoding.codes_in_a_byte, self.given
        lines = [given.folded + line * given.line_bytes for line in range(2 * len(self.codes))]
        return [
            [(line + (run * halves + half) * 4).load(F32).spread(self.lanes) for line in lines]
            for half in range(halves)
        ]

    def multiply(self, run: Value, start: Value, numbers: Sequence[Sequence[Value]], is_last: bool) -> None:
        """One vector of bytes of each column, from `start` within the run."""
        spec, given, lanes = self.spec, self.given, self.lanes
        levels = [self.levels((codes + run * given.size + start).load(U8[lanes])) for codes in self.codes]
        step = spec.a.step(given.a_k_stride)
        for half, lines in enumerate(numbers):
            k = (run * len(numbers) + half) * given.size + start
            weights = [own[half].times_plus(lines[2 * j], lines[2 * j + 1]) for j, own in enumerate(levels)]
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
        words, bits = stored.to(U32), self.encoding.bits
        return [codes.numbers_of(self.spec.isa, self.encoding, words >> x) for x in range(0, 8, bits)]


def applies(isa: Isa, problem: Problem, encoding: Blocks) -> bool:
    return problem.m <= _MAX_ROWS and not problem.invariant  # a larger M would sum in another order


def costs(isa: Isa, problem: Problem) -> grid.Costs:
    product = product_of(problem)
    vectors = len(product.b) * product.k / (isa.vector_bytes // 4)
    return grid.Costs(0.9 * vectors + EpilogueSpec.of(isa, problem).cycles, column=vectors)


def build(isa: Isa, problem: Problem, encoding: Blocks, schedule: Schedule) -> None:
    # Each column's scales and offsets take four registers, which only reuse by several rows repays.
    is_low = isa.registers <= 16 and problem.m <= 2
    walk = Walk.of(isa, problem, *((1, (2, 1)) if is_low else (isa.registers // 8, (4, 2, 1))))
    a, description = product_of(problem).a, f"cpu: product by weights decoded in registers ({isa.name})"
    spec = FloatsSpec(isa, walk, Access.of(a), gcd(encoding.size, 32))
    room = 2 * walk.columns * round_up(4 * encoding.numbers_in_a_row("scales", a.shape[-1]), LINE)
    schedule.emit(columns.step(description, spec, walk, problem, a, costs(isa, problem), room))
