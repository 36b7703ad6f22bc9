"""The kernel for `precision="int8"`: integer codes by rounded activations, for any number of rows.

A strip's codes are unpacked once, into `records` that stay in the cache while all of a task's rows pass.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...._core.blocks import Blocks
from ...._core.dtypes import UINT8
from ...._core.problem import Problem, product_of
from ...._core.protocols import Schedule
from ...._runtime.ir import F32, I8, I16, I32, I64, POINTER, U32, VOID, Function, Module, Value, Variable
from .. import grid
from ..codegen import instructions
from ..codegen.shuffles import fold, transpose
from ..elementwise.epilogue import EpilogueSpec
from ..isa import Isa
from ..kernel import LINE
from . import columns
from .columns import SUMS_STRIDE, Walk
from .records import Records, rounding_step

NAME = "quantised-int8"
_PREFETCH_BYTES = 2048

_Record = Callable[[int], Value]  # gives each of its vectors


class _Column(NamedTuple):
    codes: Value
    scales: Value
    line_bytes: Value  # from those to the offsets
    size: Value  # of a block
    groups: Value  # of chunks, one for each lane


class IntegersSpec(NamedTuple):
    isa: Isa
    walk: Walk  # if its one height is 1, so is M, and that row meets each record as it is unpacked
    records: Records
    sharing: int  # neighbouring lanes whose chunks are of one block

    def write(self) -> Module:
        module, (lanes, chunk, halves) = Module(), self.records
        is_one_row = self.walk.heights == (1,)
        of_column = self._write_one_row(module) if is_one_row else self._write_unpacking(module)
        functions = {} if is_one_row else {x: self._write_tile(module, x) for x in self.walk.heights}
        for strip in columns.strips(module, self.walk):
            f, run = strip.a.function, strip.size * halves
            groups = ((strip.k + run - 1) // run * strip.size + (lanes * chunk - 1)) // (lanes * chunk)
            for j, codes in enumerate(strip.codes):
                scales = strip.folded + 2 * j * strip.line_bytes
                rest = (strip.a, strip.sums + 4 * j) if is_one_row else (strip.room + j * self.records.size,)
                f.call(of_column, VOID, *_Column(codes, scales, strip.line_bytes, strip.size, groups), *rest)
            for tile, a, sums, rows in columns.tiles(strip, functions) if functions else ():
                f.call(tile, VOID, a, strip.room, sums, strip.a_strides[0], rows, groups * halves)
        return module

    def _unpacked(self, column: _Column) -> Iterator[tuple[Value, list[Value]]]:
        """A loop over a column's records, each with its number."""
        records, (lanes, chunk, halves) = self.records, self.records
        for group in column.codes.function.range(column.groups):
            codes = column.codes + group * (lanes * chunk)
            for line in range(0, lanes * chunk, LINE):
                (codes + (line + _PREFETCH_BYTES)).prefetch()
            words = _dealt([(codes + records.vector(i)).load(U32[lanes]) for i in range(records.words)])
            size = column.size if self.sharing == lanes else self.sharing * chunk
            scales = column.scales + group * (lanes * chunk) // size * (halves * 4)
            numbers = [x.load(F32[halves * lanes]) for x in (scales, scales + column.line_bytes)]
            for half in range(halves):
                vectors = words if halves == 1 else [x >> 4 * half & 0x0F0F0F0F for x in words]
                blocks = [lane // self.sharing * halves + half for lane in range(lanes)]
                yield group * halves + half, [*vectors, *(x.shuffle(blocks) for x in numbers)]

    def _stored(self, start: Value) -> _Record:
        return lambda index: (start + self.records.vector(index)).load(U32[self.records.lanes])

    def _write_one_row(self, module: Module) -> Function:
        f = module.function("one_row", POINTER, POINTER, *[I64] * 3, POINTER, POINTER)
        *column, a, sums = f.arguments
        cell = Variable(f.constant(F32[self.records.lanes], 0))
        for number, vectors in self._unpacked(_Column(*column)):
            self._multiply(f, [cell], [self._stored(a + number * self.records.size)], [vectors.__getitem__])
        sums.store(fold(cell.value, Value.__add__))
        return f

    def _write_unpacking(self, module: Module) -> Function:
        """The records of a strip's columns alternate."""
        f = module.function("unpack", POINTER, POINTER, *[I64] * 3, POINTER)
        *column, target = f.arguments
        for number, vectors in self._unpacked(_Column(*column)):
            for index, vector in enumerate(vectors):
                (
                    target + number * (self.walk.columns * self.records.size) + self.records.vector(index)
                ).store(vector)
        return f

    def _write_tile(self, module: Module, height: int) -> Function:
        """Rows past the end repeat the last."""
        f = module.function(f"tile_{height}", *[POINTER] * 3, *[I64] * 3)
        a, b, sums, row_stride, rows, count = f.arguments
        size, width = self.records.size, self.walk.columns
        starts = [a + (rows - 1).at_most(row) * row_stride for row in range(height)]
        cells = [Variable(f.constant(F32[self.records.lanes], 0)) for _ in range(height * width)]
        for number in f.range(count):
            of_a = [self._stored(start + number * size) for start in starts]
            self._multiply(
                f, cells, of_a, [self._stored(b + (number * width + j) * size) for j in range(width)]
            )
        for index, cell in enumerate(cells):
            (sums + index // width * SUMS_STRIDE + index % width * 4).store(fold(cell.value, Value.__add__))
        return f

    def _multiply(
        self, f: Function, cells: Sequence[Variable], of_a: Sequence[_Record], of_b: Sequence[_Record]
    ) -> None:
        """Adds the product of each pair of records to its cell. Those go row by row."""
        unit, lanes, words = _unit(self.isa), self.records.lanes, self.records.words
        # Without a dot product, sums stay in 16 bits. Sixteen terms of at most 15 * 127 fit.
        dots = [f.constant(I16[2 * lanes] if unit == "madd" else I32[lanes], 0)] * len(cells)
        for word in range(words):
            rows, codes = ([record(word).view(I8) for record in side] for side in (of_a, of_b))
            for index, (x, y) in enumerate(itertools.product(rows, codes)):
                if unit == "madd":
                    dots[index] += instructions.multiply_byte_pairs(y, x)
                elif unit == "vnni":
                    dots[index] = instructions.dot_mixed_bytes(dots[index], y, x)
                else:
                    dots[index] = instructions.dot_like_bytes(dots[index], y, x)
            if len(of_a) > 1:  # or LLVM reorders the sums, and runs out of registers
                dots = f.pin(dots, self.isa.register_class)
        for cell, dot, pair in zip(cells, dots, itertools.product(of_a, of_b), strict=True):
            (step, total), (scale, offset) = ([x(words + i).view(F32) for i in (0, 1)] for x in pair)
            whole = instructions.multiply_pairs(dot, dot.like(1)) if unit == "madd" else dot
            cell.value = (whole.to(F32) * step).times_plus(scale, total.times_plus(offset, cell.value))


def _dealt(vectors: Sequence[Value]) -> list[Value]:
    """Vector i gets lanes i, i + count, i + 2 * count and so on, of all the vectors in a row."""
    count, lanes = len(vectors), vectors[0].lanes
    if count == lanes:
        return transpose(vectors)
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [x.shuffle(range(odd, 2 * lanes, 2), y) for odd in (0, 1) for x, y in pairs]
    return list(vectors)


def _unit(isa: Isa) -> str | None:
    usable = ("vnni", "sdot", *["madd"] * (isa.vector_bytes > 16))
    return next((name for name in usable if name in isa.units), None)


def refusal(isa: Isa, problem: Problem, encoding: Blocks) -> str | None:
    if problem.precision != "int8":
        return 'it rounds a only with precision="int8"'
    if encoding.table or encoding.code_type is not UINT8:
        return "the weights are no integers"
    if not _unit(isa) or (encoding.bits == 8 and _unit(isa) != "vnni"):
        return "this processor has no fast, exact product of such bytes"
    lanes, chunk, _ = Records.of(isa, encoding)
    if chunk < 16 or (lanes % (chunks := encoding.size // chunk) and chunks % lanes):
        return f"blocks of {encoding.size} do not fit its vectors"
    return None


def costs(isa: Isa, problem: Problem) -> grid.Costs:
    product = product_of(problem)
    vectors = len(product.b) * product.k / isa.vector_bytes
    return grid.Costs(0.8 * vectors + EpilogueSpec.of(isa, problem).cycles, column=2 * vectors)


def build(isa: Isa, problem: Problem, encoding: Blocks, schedule: Schedule) -> None:
    records, a = Records.of(isa, encoding), product_of(problem).a
    row_bytes = records.in_a_row(encoding, a.shape[-1]) * records.size
    rounded = schedule.scratch(UINT8, (*a.shape[:-1], row_bytes), LINE)
    schedule.emit(rounding_step(isa, problem, encoding, rounded))
    tiles = (1, (1,)) if problem.m == 1 else (4, (4, 2, 1) if isa.registers > 16 else (2, 1))
    walk = Walk.of(isa, problem, *tiles)
    spec = IntegersSpec(isa, walk, records, min(encoding.size // records.chunk, records.lanes))
    description, room = f"cpu: integer product by codes ({isa.name})", walk.columns * row_bytes
    schedule.emit(columns.step(description, spec, walk, problem, rounded, costs(isa, problem), room))
